"""Apply a linear model to rows. This runs on the workers."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dasktrain._sizeof import Sized
from dasktrain.errors import GpuFaultError
from dasktrain.gpu import memory
from dasktrain.gpu.matrix import put_matrix
from dasktrain.linear.coefficients import Coefficients
from dasktrain.matrix import Matrix

# Apart from the predictors, which may yet be sent to a worker that has no GPU.
_copies: dict[int, memory.Array] = {}


def _free_gpu_copy(predictor_id: int) -> None:
    del _copies[predictor_id]
    memory.give_back()


@dataclass(frozen=True)
class Predictor(Sized):
    """``finish(X @ coefficients + intercept)``: an index into ``classes`` if those are given.

    If it ``prefers_gpu``, it uses one in any process that has claimed one.
    """

    coefficients: Coefficients
    intercept: np.ndarray
    finish: Callable[[np.ndarray], np.ndarray]
    classes: np.ndarray | None = None
    prefers_gpu: bool = False

    def __call__(self, X: Matrix) -> np.ndarray:
        result = self.finish(self._multiply(self.coefficients.reindex_columns(X)) + self.intercept)
        return result if self.classes is None else self.classes[result]

    def _multiply(self, X: Matrix) -> np.ndarray:
        if self.prefers_gpu and memory.claimed is not None and len(X.data):
            try:
                with memory.on_gpu():
                    return memory.fetch(put_matrix(X).dot(self._get_gpu_weights()))
            except GpuFaultError as fault:
                logging.getLogger("dasktrain").warning(
                    "Predicting on the CPU, as the GPU failed: %s", str(fault)
                )
        return X.dot(self.coefficients.weights)

    def _get_gpu_weights(self) -> memory.Array:
        """Copy the weights to the GPU once for all of a process's chunks."""
        if id(self) not in _copies:
            _copies[id(self)] = memory.put(self.coefficients.weights, np.float64)
            weakref.finalize(self, _free_gpu_copy, id(self))
        return _copies[id(self)]
