"""``TfidfTransformer``."""

from __future__ import annotations

import functools
from typing import Any, ClassVar, Self

import numpy as np

from dasktrain import base
from dasktrain import model_schema as stored
from dasktrain.features import display
from dasktrain.features.transformer import Transformer
from dasktrain.features.weighting import Weighting, count_documents
from dasktrain.inputs.features import Features
from dasktrain.inputs.transform import add_over_chunks, map_to_sparse
from dasktrain.report.card import Card

_POWERS = {None: 0, "l1": 1, "l2": 2}


class TfidfTransformer(Transformer):
    """Weigh counts by how rare their columns are, and scale each row, as scikit-learn does.

    ``fit`` streams through the chunks once, and holds none of them.

    Parameters
    ----------
    norm : {"l2", "l1"} or None
        Scale each row to length 1.
    use_idf : bool
        Multiply each column by ``1 + log(n_rows / rows that use it)``.
    smooth_idf : bool
        Add 1 to both of those counts. Without it, a column that no row uses counts as used once.
    sublinear_tf : bool
        Replace each count by ``1 + log(count)``, keeping its sign.

    Attributes
    ----------
    idf_ : ndarray of shape (n_features,)
        If ``use_idf``.

    Examples
    --------
    >>> import dasktrain as dt
    >>> dt.TfidfTransformer().fit_transform([[1, 1], [2, 0]]).toarray().round(2)
    array([[0.58, 0.81],
           [1.  , 0.  ]])
    """

    _rules: ClassVar[dict[str, base.Rule]] = {
        "norm": base.one_of("l2", "l1", None),
        "use_idf": base.BOOLEAN,
        "smooth_idf": base.BOOLEAN,
        "sublinear_tf": base.BOOLEAN,
    }
    _stored_attributes: ClassVar[stored.Attributes] = {"idf_": stored.FLOAT_VECTOR}

    def __init__(
        self,
        *,
        norm: str | None = "l2",
        use_idf: bool = True,
        smooth_idf: bool = True,
        sublinear_tf: bool = False,
    ) -> None:
        self._keep_arguments(locals())

    norm: str | None
    use_idf: bool
    smooth_idf: bool
    sublinear_tf: bool

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.transformer_tags.preserves_dtype = True, ["float64", "float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Count the rows that use each column. ``X`` is in memory or in Dask, sparse or dense."""
        self._check_params()
        if self._feeds_fitted_model():
            return self
        features = Features.of(X)
        if self.use_idf:
            count = functools.partial(count_documents, features.converter())
            n_rows, used = add_over_chunks(count, features.data)
            if n_rows == 0:
                raise ValueError("X has no rows (0 samples); at least 1 is needed.")
            counts = np.maximum(used.dense()[:, 0] + self.smooth_idf, 1)
            self.idf_ = 1 + np.log((n_rows + self.smooth_idf) / counts)
        else:
            self.__dict__.pop("idf_", None)
        self._remember(self._new_schema(features))
        return self

    def transform(self, X: Any) -> Any:
        """Return a SciPy CSR matrix or, for Dask input, a lazy array of sparse chunks."""
        features = self._schema().match(X)
        dtype = np.float32 if getattr(features.data, "dtype", None) == np.float32 else np.float64
        settings = (vars(self).get("idf_"), bool(self.sublinear_tf), _POWERS[self.norm], dtype)
        weighting = Weighting(features.converter(), *settings)
        return map_to_sparse(weighting, features.data, features.n_columns, dtype)

    def _card(self) -> Card:
        return display.tfidf_card(self)

    def _check_fitted_state(self) -> None:
        shape = (self._schema().n_columns,)
        if "idf_" in vars(self) and self.idf_.shape != shape:
            raise ValueError(f"its idf_ does not have the shape {shape}")
