"""scikit-learn's side of the benchmarks."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse
from sklearn.linear_model import SGDClassifier

#: The job of ``dasktrain fit logistic``, as a script that takes a data file and a model file.
SCRIPT = """
import pickle, sys
from sklearn.datasets import load_svmlight_file
from sklearn.linear_model import LogisticRegression
model = LogisticRegression().fit(*load_svmlight_file(sys.argv[1]))
with open(sys.argv[2], "wb") as file:
    pickle.dump(model, file)
"""


def to_scipy(X: Any) -> Any:
    """Compute a Dask array as a CSR matrix with the 32-bit indices that scikit-learn wants."""
    blocks = [block.compute().to_scipy_sparse() for block in X.to_delayed().ravel()]
    X = scipy.sparse.vstack(blocks, format="csr")
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    return X


def three_epochs(X: Any, y: Any, alpha: float) -> Any:
    return SGDClassifier("log_loss", alpha=alpha, max_iter=3, tol=None, random_state=0).fit(X, y)
