"""The one place that imports the GPU's libraries, and only when they are first used.

A client and a scheduler pass our GPU functions around without having these.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from dasktrain._kernel_cache import enable_cache

# With no more for a thread, each of a GPU's processors runs at least 16 warps at once.
_MOST_REGISTERS = 128


@dataclass(frozen=True, eq=False)
class Libraries:
    """``compile(function, device)`` makes a kernel or, if ``device``, a function for kernels."""

    cupy: Any
    sparse: Any
    cuda: Any
    nvml: Any
    compile: Callable[[Callable[..., Any], bool], Any]
    lanes: int = 32


@functools.cache
def load() -> Libraries:
    cupy, sparse, nvml = map(import_module, ("cupy", "cupyx.scipy.sparse", "pynvml"))
    import_module("numba_cuda")  # without it, the next line finds Numba's own, older target
    cuda = import_module("numba.cuda")
    if not hasattr(np, "row_stack"):  # NumPy 2.5 has dropped it, and numba-cuda 0.30 looks it up
        vars(np)["row_stack"] = lambda rows: np.vstack(rows)
        try:
            import_module("numba.cuda.np.arrayobj")
        finally:
            vars(np).pop("row_stack", None)

    def compile(function: Callable[..., Any], device: bool) -> Any:
        if device:
            return cuda.jit(device=True)(function)
        return enable_cache(cuda.jit(max_registers=_MOST_REGISTERS)(function))

    return Libraries(cupy, sparse, cuda, nvml, compile)


class Library:
    """Stands for one of the ``Libraries``."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools that inspect a module look for these
            raise AttributeError(name)
        return getattr(getattr(load(), self._name), name)


cupy, sparse, cuda, nvml = map(Library, ("cupy", "sparse", "cuda", "nvml"))
