"""What the transformers share: ``set_output``, and their part in a pipeline's warm start."""

from __future__ import annotations

from typing import Any, Self

from sklearn import get_config
from sklearn.base import TransformerMixin

from dasktrain import base
from dasktrain.pipeline_guards import WARM_START_ADVICE, find_adjacent_steps

_OUTPUT_RULES = {"transform": base.one_of(None, "default", "pandas", "polars")}


class Transformer(TransformerMixin, base.Estimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Base of the transformers.

    scikit-learn's own ``set_output`` is turned off, because it computes Dask input, refuses sparse
    output, and renames a frame's columns by position.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(auto_wrap_output_keys=None, **kwargs)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Choose the container of dense output in memory. Dask and sparse output stay as they are.

        Parameters
        ----------
        transform : {"default", "pandas", "polars"}, optional
            None changes nothing.
        """
        base.check_arguments("set_output", _OUTPUT_RULES, transform=transform)
        if transform is not None:
            self._sklearn_output_config = {"transform": transform}  # which clone copies
        return self

    def _get_output_container(self) -> str:
        config = vars(self).get("_sklearn_output_config", {})
        return config.get("transform", get_config()["transform_output"])

    def _feeds_fitted_model(self) -> bool:
        """Say whether a pipeline is adding to a later step's model, which needs these features."""
        later_steps = find_adjacent_steps(self)[1]
        if not any(getattr(step, "_keeps_fitted_model", bool)() for step in later_steps):
            return False
        if not hasattr(self, self._fitted_mark):
            raise ValueError(
                f"warm_start keeps the fitted trees, but the {type(self).__name__} before them is "
                f"not fitted, so it would give them other features. {WARM_START_ADVICE}"
            )
        return True
