"""Two ways to run our GPU kernels without a GPU, on the arrays of ``mock_cupy``.

``simulated`` is Numba's CUDA simulator, with several lanes and teams. ``one_lane`` compiles a
kernel for the CPU as a single team of a single lane, which is quick enough for whole fits.
"""

import sys
import threading
import types
from collections import namedtuple

import numba
import numpy as np

from dasktrain._kernel_cache import enable_cache
from tests.gpu.mock_cupy import plain

#: Each kernel that has been launched, with the types of its arguments.
LAUNCHED = set()
_Index = namedtuple("_Index", "x")


class _Launcher:
    def __init__(self, function, run):
        self._function, self._run = function, run

    def __getitem__(self, configuration):
        assert configuration[0] >= 128, "Numba would warn of low occupancy"
        return self._launch

    def _launch(self, *args):
        args = plain(args)
        assert all(arg.size for arg in args if isinstance(arg, np.ndarray))
        name = f"{self._function.__module__}.{self._function.__name__}"
        LAUNCHED.add((name, tuple(map(numba.typeof, args))))
        self._run(*args)


def _add(array, index, value):
    old = array[index]
    array[index] = old + value
    return old


def one_lane():
    """Return a ``cuda`` module, the function that compiles for it, and its lanes."""
    cuda = types.ModuleType("one_lane")
    cuda.threadIdx = cuda.blockIdx = _Index(0)
    cuda.gridDim = _Index(1)
    cuda.grid, cuda.gridsize = numba.njit(lambda _: 0), numba.njit(lambda _: 1)
    cuda.atomic = types.ModuleType("atomic")
    cuda.atomic.add = numba.njit(_add)
    cuda.syncthreads = numba.njit(lambda: None)
    cuda.shfl_xor_sync = numba.njit(lambda mask, value, lane: np.float32(0))

    def compile(function, device):
        if device:
            return numba.njit(function, error_model="numpy")
        # Under its own name, it would share a cache with the real thing.
        function.__qualname__ += "_on_one_lane"
        return _Launcher(function, enable_cache(numba.njit(function, error_model="numpy")))

    return cuda, compile, 1


def simulated(n_teams, n_lanes):
    """The same, for the simulator. It has no shuffles, so we make those of its barriers."""
    from numba.cuda.simulator import kernel as simulator

    passing = {}

    class Cuda:
        def __getattr__(self, name):
            return getattr(simulator._get_kernel_context(), name)

        def shfl_xor_sync(self, mask, value, flip):
            if flip >= n_lanes:
                return type(value)(0)
            lane = threading.current_thread().threadIdx.x
            passing[lane] = value
            self.syncthreads()
            value = passing[lane ^ flip]
            self.syncthreads()
            return value

    def compile(function, device):
        def run(*args):
            interval = sys.getswitchinterval()
            sys.setswitchinterval(1e-6)  # the simulator's main thread spins while lanes wait
            try:
                simulator.FakeCUDAKernel(function, device=False)[n_teams, n_lanes](*args)
            finally:
                sys.setswitchinterval(interval)

        return function if device else _Launcher(function, run)

    return Cuda(), compile, n_lanes
