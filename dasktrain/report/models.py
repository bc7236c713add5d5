"""What every model's display has: its settings and its report, around what its family shows."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

from dasktrain.report import summary
from dasktrain.report.card import Card, label


def model_card(model: Any, fitted: Card | None, *, parameters: bool = True) -> Card:
    """``fitted`` has the family's facts and tables, and is None before ``fit``."""
    defaults = inspect.signature(type(model)).parameters
    values = {name: repr(value) for name, value in model.get_params(deep=False).items()}
    changed = [
        f"{name}={label(value, 32)}"
        for name, value in values.items()
        if name not in defaults or value != repr(defaults[name].default)
    ]
    folded = [summary.card(model.report_, "Report")] if hasattr(model, "report_") else []
    if parameters:
        folded.append(Card("Parameters", facts={name: label(v, 300) for name, v in values.items()}))
    card = fitted or Card(facts={"State": "not fitted"})
    return replace(card, title=type(model).__name__, remark=", ".join(changed), folded=folded)
