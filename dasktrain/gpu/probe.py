"""Find this process's GPUs, and claim one. These run on the workers."""

from __future__ import annotations

import functools
import os
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dasktrain._process import this_process
from dasktrain.gpu import libraries, memory
from dasktrain.gpu.libraries import cuda, cupy, nvml
from dasktrain.gpu.matrix import Dense, Sparse
from dasktrain.gpu.memory import describe, fetch, put


@dataclass(frozen=True)
class Gpu:
    """``ordinal`` is CUDA's number for it in one process. ``busy`` is a share of recent time."""

    uuid: str
    ordinal: int
    name: str
    memory_bytes: int
    free_bytes: int
    busy: float | None = None


@dataclass(frozen=True)
class Survey:
    """The GPUs that a process may use, or the ``problem`` that leaves it none."""

    process: str
    gpus: list[Gpu] = field(default_factory=list)
    has_claimed: bool = False
    problem: str | None = None


def survey() -> Survey:
    """Ask CUDA's driver, which applies ``CUDA_VISIBLE_DEVICES``. This takes no GPU memory."""
    process = this_process()
    try:
        libraries.load()
    except Exception as error:  # a broken library may raise anything as it is imported
        remedy = "pip install '.[gpu]' in a clone of dasktrain, on Python 3.14"
        return Survey(process, problem=f"the gpu extra does not load ({describe(error)}); {remedy}")
    try:
        devices = list(cuda.gpus)
        if memory.claimed is not None:
            devices = [devices[memory.claimed]]
        elif "dask_cuda" in sys.modules:  # its workers see every GPU, and each owns its first
            devices = devices[:1]
        gpus, cause = list(map(_measure, devices)), ""
    except Exception as error:
        gpus, cause = [], f" ({describe(error)})"
    if gpus:
        return Survey(process, gpus, memory.claimed is not None)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    hint = "; it needs NVIDIA's driver 580 or newer"
    hint = hint if visible is None else f", with CUDA_VISIBLE_DEVICES={visible!r}"
    return Survey(process, problem=f"CUDA finds no GPU{cause}{hint}")


def _measure(device: Any) -> Gpu:
    total = free = int(cupy.cuda.runtime.getDeviceProperties(device.id)["totalGlobalMem"])
    busy = None
    try:
        nvml.nvmlInit()
        handle = nvml.nvmlDeviceGetHandleByUUID(device.uuid)
        free = min(total, int(nvml.nvmlDeviceGetMemoryInfo(handle).free))
        busy = nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
    except nvml.NVMLError:  # as for a part of a GPU; ``claim`` finds what is free
        pass
    return Gpu(device.uuid, int(device.id), str(device.name), total, free, busy)


def claim(ordinal: int) -> int | str:
    """Take a GPU, unless this process has one. Return its free bytes, or why it cannot be used."""
    ordinal = ordinal if memory.claimed is None else memory.claimed
    try:
        cupy.cuda.Device(ordinal).use()
        _try_out(libraries.load(), ordinal)
        memory.claimed = ordinal
        free = cupy.cuda.Device(ordinal).mem_info[0]
        return int(free + cupy.get_default_memory_pool().free_bytes())
    except Exception as error:
        return f"the GPU's libraries fail ({describe(error)})"


@functools.cache
def _try_out(*_: Any) -> None:
    """Multiply by a small matrix, which takes CuPy, cuBLAS, cuSPARSE and a kernel of ours."""
    values, vector = np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([[5.0], [6.0]])
    indptr, indices = put(np.array([0, 2, 4])), put(np.array([0, 1, 0, 1], np.int32))
    for X in (Dense(put(values)), Sparse(indptr, indices, put(values.ravel()), 2)):
        if not np.array_equal(fetch(X.transpose_dot(put(vector))), values.T @ vector):
            raise ArithmeticError("a product is wrong")
