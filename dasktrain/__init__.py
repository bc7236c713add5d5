"""Train large sparse models on Dask, behind scikit-learn's interface."""

from __future__ import annotations

import ast
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# The only list of public names. Each is imported on first use, because every Dask process imports
# this package for its sizeof entry point.
if TYPE_CHECKING:
    from dasktrain.atomic import atomic_file as atomic_file
    from dasktrain.boosting.estimators import BoostedTreesClassifier as BoostedTreesClassifier
    from dasktrain.boosting.estimators import BoostedTreesRegressor as BoostedTreesRegressor
    from dasktrain.datasets import make_clicks as make_clicks
    from dasktrain.datasets import make_ratings as make_ratings
    from dasktrain.datasets import make_web as make_web
    from dasktrain.datasets import make_wide as make_wide
    from dasktrain.embedding.estimators import GloVe as GloVe
    from dasktrain.embedding.estimators import Word2Vec as Word2Vec
    from dasktrain.embedding.vectors import WordVectors as WordVectors
    from dasktrain.embedding.vectors import read_word2vec as read_word2vec
    from dasktrain.errors import ClusterError as ClusterError
    from dasktrain.errors import DeviceError as DeviceError
    from dasktrain.errors import DivergenceError as DivergenceError
    from dasktrain.errors import UnknownWordError as UnknownWordError
    from dasktrain.features.encoders import CountEncoder as CountEncoder
    from dasktrain.features.encoders import TargetEncoder as TargetEncoder
    from dasktrain.features.hasher import FeatureHasher as FeatureHasher
    from dasktrain.features.tfidf import TfidfTransformer as TfidfTransformer
    from dasktrain.graph.algorithms import connected_components as connected_components
    from dasktrain.graph.algorithms import label_propagation as label_propagation
    from dasktrain.graph.algorithms import pagerank as pagerank
    from dasktrain.graph.algorithms import pregel as pregel
    from dasktrain.graph.algorithms import shortest_paths as shortest_paths
    from dasktrain.graph.graph import Graph as Graph
    from dasktrain.graph.reading import read_edges as read_edges
    from dasktrain.inputs.text import WORD_PATTERN as WORD_PATTERN
    from dasktrain.io.criteo import read_criteo as read_criteo
    from dasktrain.io.ratings import read_ratings as read_ratings
    from dasktrain.io.svmlight import read_svmlight as read_svmlight
    from dasktrain.io.svmlight_writer import write_svmlight as write_svmlight
    from dasktrain.io.table import read_table as read_table
    from dasktrain.io.text import TextFiles as TextFiles
    from dasktrain.linear.classifiers import LinearSVC as LinearSVC
    from dasktrain.linear.classifiers import LogisticRegression as LogisticRegression
    from dasktrain.linear.graph_logistic import GraphLogisticRegression as GraphLogisticRegression
    from dasktrain.linear.path import regularization_path as regularization_path
    from dasktrain.linear.regressors import ElasticNet as ElasticNet
    from dasktrain.linear.regressors import LinearRegression as LinearRegression
    from dasktrain.linear.regressors import PoissonRegressor as PoissonRegressor
    from dasktrain.linear.regressors import Ridge as Ridge
    from dasktrain.linear.sgd_estimators import SGDClassifier as SGDClassifier
    from dasktrain.linear.sgd_estimators import SGDRegressor as SGDRegressor
    from dasktrain.loops import Scope as Scope
    from dasktrain.metrics import accuracy_score as accuracy_score
    from dasktrain.metrics import d2_poisson_score as d2_poisson_score
    from dasktrain.metrics import log_loss as log_loss
    from dasktrain.metrics import r2_score as r2_score
    from dasktrain.metrics import roc_auc_score as roc_auc_score
    from dasktrain.metrics import root_mean_squared_error as root_mean_squared_error
    from dasktrain.model_selection import train_test_split as train_test_split
    from dasktrain.recommend.estimators import ALS as ALS
    from dasktrain.recommend.scores import ranking_scores as ranking_scores
    from dasktrain.recommend.splits import split_by_time as split_by_time
    from dasktrain.recommend.splits import split_by_user as split_by_user
    from dasktrain.report.comparison import Comparison as Comparison
    from dasktrain.report.comparison import compare as compare
    from dasktrain.report.devices import devices as devices
    from dasktrain.report.report import Report as Report
    from dasktrain.store import load as load
    from dasktrain.store import save as save


def _parse_exports(spec: Any) -> dict[str, str]:
    """Return the module of each name that a package's ``TYPE_CHECKING`` block imports."""
    source = spec.loader.get_data(spec.origin)
    block = next(node for node in ast.parse(source).body if isinstance(node, ast.If))
    imports = [node for node in block.body if isinstance(node, ast.ImportFrom)]
    return {alias.name: str(node.module) for node in imports for alias in node.names}


_MODULES_BY_EXPORT = _parse_exports(__spec__)
__all__ = sorted(_MODULES_BY_EXPORT)


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_EXPORT:
        raise AttributeError(f"module 'dasktrain' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_MODULES_BY_EXPORT[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
