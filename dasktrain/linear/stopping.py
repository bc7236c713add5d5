"""When SGD stops, and when it has diverged."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from dasktrain.errors import DivergenceError


@dataclass
class Progress:
    """The losses of a fit so far, in periods of about an epoch.

    ``best`` is a range value: the weights and intercept that had the least validation loss. The
    other fields can be stored.
    """

    step: int = 0
    period_loss_sum: float = 0.0
    period_steps: int = 0
    last_period_loss: float = math.nan
    best_loss: float = math.inf
    n_periods_no_change: int = 0
    n_plateaus: int = 0
    n_halvings: int = 0
    validated_at: int = 0
    validation_losses: list[float] = field(default_factory=list)
    best: Any = None

    def add_step(self, loss: float, period: int) -> bool:
        """Count a step, and say whether it ended a period."""
        self.step += 1
        self.period_loss_sum += loss
        self.period_steps += 1
        if self.period_steps < period:
            return False
        self.last_period_loss = self.period_loss_sum / self.period_steps
        self.period_loss_sum, self.period_steps = 0.0, 0
        return True

    def record_period(self, loss: float, min_gain: float) -> bool:
        """Count a period without ``min_gain`` as one of no change. Return if it is the best."""
        self.n_periods_no_change = (
            self.n_periods_no_change + 1 if loss > self.best_loss - min_gain else 0
        )
        self.n_plateaus += self.n_periods_no_change > 1  # one alone is often chance
        best, self.best_loss = loss < self.best_loss, min(loss, self.best_loss)
        return best


def create_divergence_error(step: int, loss: float, adaptive: bool) -> DivergenceError:
    remedy = "Lower eta0" if adaptive else "Lower eta0, scale X, or use learning_rate='adagrad'"
    return DivergenceError(f"SGD diverged: the loss is {loss:.3g} at step {step}. {remedy}.")
