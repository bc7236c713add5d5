"""A card and a figure as a page that needs no other file and runs no script."""

from __future__ import annotations

import base64
import io
import os
from typing import TYPE_CHECKING

from dasktrain.atomic import atomic_file
from dasktrain.report.card import Card, render

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def page(card: Card, figure: Figure) -> str:
    figure.savefig(picture := io.BytesIO(), format="png", dpi=150)
    return render("page.html", card=card, picture=base64.b64encode(picture.getvalue()).decode())


def written(text: str, path: str | os.PathLike[str] | None) -> str | None:
    """Return the text or, given a path, write it there."""
    if path is None:
        return text
    with atomic_file(path) as file:
        file.write(text.encode())
    return None
