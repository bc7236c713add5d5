"""Choose between the CPU and the GPUs, before training, and keep the reason."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dask.utils import format_bytes

from dasktrain.errors import DeviceError
from dasktrain.gpu import probe
from dasktrain.gpu.probe import Gpu, Survey
from dasktrain.runtime import settings
from dasktrain.runtime.executor import Executor, Worker
from dasktrain.runtime.gpus import Footprint, match, select, tabulate
from dasktrain.runtime.interrupts import interruptible
from dasktrain.runtime.placement import assign_workers, worker_needs
from dasktrain.runtime.probe import get_address

# These are cautious guesses, not measurements. Starting covers imports, a context and kernels.
_START_SECONDS, _ROUND_SECONDS = 6.0, 0.005
_BUS_BYTES_A_SECOND, _NETWORK_BYTES_A_SECOND = 3e9, 5e8
_CORES_A_GPU = 100
# "auto" takes a GPU only if it should be this many times quicker.
_MARGIN = 1.5
# This keeps a joined shard's count of values within the 32 bits that cuSPARSE takes.
_LARGEST_RUN_BYTES = 2**32
NO_KERNELS = "it has no GPU kernels"


@dataclass(frozen=True)
class Wish:
    """An estimator's ``device``, whether it has a seed, and why it could use no GPU, if so."""

    device: str = "auto"
    seeded: bool = False
    obstacle: str | None = NO_KERNELS


@dataclass(frozen=True)
class Demand:
    """What a family's training would ask of GPUs, and what it would spare the CPU.

    On the GPUs, ``sharded_bytes`` are split into at most ``max_shard_count`` parts, and each has
    ``replicated_bytes``. ``core_seconds`` is the time that one core would take for the kernels.
    ``upload_bytes`` go to the GPUs once, and ``round_bytes`` cross in each round. ``host_bytes`` is
    the state that a GPU's worker must hold.
    """

    family: str
    sharded_bytes: float
    replicated_bytes: float
    max_shard_count: int
    host_bytes: float
    core_seconds: float
    upload_bytes: float
    round_bytes: float
    n_rounds: float
    repeats_exactly: bool = True

    @property
    def footprint(self) -> Footprint:
        return Footprint(self.sharded_bytes, self.replicated_bytes, self.max_shard_count)

    def repays(self, n_threads: int, remote: bool) -> bool:
        """Judge by a single GPU, so that no worker has to look for one before a short job."""
        copying = (self.upload_bytes + self.n_rounds * self.round_bytes) / _BUS_BYTES_A_SECOND
        copying += remote * self.upload_bytes / _NETWORK_BYTES_A_SECOND
        waiting = _START_SECONDS + self.n_rounds * _ROUND_SECONDS
        gpu_seconds = waiting + copying + self.core_seconds / _CORES_A_GPU
        return self.core_seconds / n_threads > _MARGIN * gpu_seconds


class Devices:
    """A job's choice. ``gpus`` has the workers that train on one, and is empty for the CPU."""

    def __init__(self, executor: Executor, wish: Wish) -> None:
        self._executor, self._seeded = executor, wish.seeded
        self._wanted = settings.wanted_device(wish.device)
        self._surveys: dict[str, Survey] = {}
        self.gpus: dict[str, Gpu] = {}
        #: Why the job is on its device.
        self.reason = "device='cpu'" if self._wanted == "cpu" else wish.obstacle
        self._ruled_out = self.reason is not None

    @property
    def insists(self) -> bool:
        return self._wanted == "cuda" and not self._ruled_out

    @property
    def table(self) -> list[list[object]]:
        return tabulate(self._surveys, self.gpus)

    def assign_workers(self, n_shards: int) -> list[str]:
        """Return a worker for each of some new shards: one with a GPU, if training is on GPUs."""
        workers = [Worker(address, 1) for address in self.gpus] or self._executor.workers
        return assign_workers([None] * n_shards, workers)

    def plan_runs(self, sizes: Sequence[int]) -> list[range]:
        """Return the runs of shards, of these sizes in bytes, that the GPUs should join."""
        runs_per_gpu = math.ceil(max(1, sum(sizes)) / len(self.gpus) / _LARGEST_RUN_BYTES)
        run_count = min(len(sizes), len(self.gpus) * runs_per_gpu)
        edges = [-(-run * len(sizes) // run_count) for run in range(run_count + 1)]
        return [range(*pair) for pair in itertools.pairwise(edges)]

    def check(self) -> None:
        """Refuse at once, and not after the data has loaded, where a GPU must be and is not."""
        if self.insists and not self.claim(Footprint(0, 0, 1)):
            self._refuse(self._lack())

    def choose(self, demand: Demand, unsuited: str | None = None) -> bool:
        """Say whether training is on GPUs. ``unsuited`` is a reason that only "auto" heeds."""
        had_gpus, self.gpus = bool(self.gpus), {}
        if self._ruled_out:
            return False
        if not self.insists and (objection := self._object(demand, unsuited)):
            self.reason = objection
            return False
        # After a fault, the GPU's worker may be on its way back.
        deadline = time.monotonic() + had_gpus * settings.seconds("stall-timeout") / 4
        while not (gpus := self.claim(demand.footprint, demand.host_bytes)):
            if time.monotonic() >= deadline:
                self._refuse(self._lack(demand))
                return False
            with interruptible():
                time.sleep(0.5)
            self._executor.refresh()
        self.gpus = gpus
        self.reason = "device='cuda'" if self.insists else "the work should repay the copy"
        return True

    def give_up(self, fault: str) -> None:
        """A GPU has failed in training, so go on without any."""
        self.gpus = {}
        self._refuse(f"a GPU failed in training ({fault})")
        self._ruled_out = True

    def preview(self) -> list[list[object]]:
        """Return the table as it would be if every worker took a GPU, without taking any."""
        self._look()
        return tabulate(self._surveys, self._match_working())

    def _look(self) -> None:
        answers = self._executor.call(probe.survey)
        alive = {worker.address for worker in self._executor.workers}
        self._surveys = {a: s for a, s in answers.items() if a in alive and isinstance(s, Survey)}

    def claim(self, footprint: Footprint, host_bytes: float = 0) -> dict[str, Gpu]:
        """Start the GPUs that have room, and return those that work and then still have it."""
        self._look()
        for worker in self._executor.workers:
            if host_bytes and (worker.memory_bytes or float("inf")) < worker_needs(host_bytes):
                needed = format_bytes(worker_needs(host_bytes))
                self._note(worker.address, f"its memory_limit is under the {needed} for the model")
        started: set[str] = set()
        while True:
            chosen = select(self._match_working(), footprint)
            if not (new := {a: gpu.ordinal for a, gpu in chosen.items() if a not in started}):
                return chosen
            answers = self._executor.call(_claim, new)
            for address in new:
                started.add(address)
                if isinstance(free := answers.get(address), int):
                    gpus = [replace(chosen[address], free_bytes=free)]
                    survey = replace(self._surveys[address], gpus=gpus, has_claimed=True)
                    self._surveys[address] = survey
                else:
                    self._note(address, free if isinstance(free, str) else "it does not answer")

    def _match_working(self) -> dict[str, Gpu]:
        return match({a: survey for a, survey in self._surveys.items() if not survey.problem})

    def _note(self, address: str, problem: str) -> None:
        if address in self._surveys and not self._surveys[address].problem:
            self._surveys[address] = replace(self._surveys[address], problem=problem)

    def _object(self, demand: Demand, unsuited: str | None) -> str | None:
        if demand.family not in settings.trusted_kernels():
            return f"its GPU kernels, {demand.family!r}, have not passed on a real device"
        if self._seeded and not demand.repeats_exactly:
            return "random_state is set, and its GPU kernels do not repeat exactly"
        n_threads = sum(worker.n_threads for worker in self._executor.workers)
        repays = demand.repays(n_threads, self._executor.remote)
        return unsuited or (None if repays else "the work would not repay the copy to a GPU")

    def _lack(self, demand: Demand | None = None) -> str:
        working = self._match_working()
        if working and demand is not None:
            free = sorted((gpu.free_bytes for gpu in working.values()), reverse=True)
            n_gpus = min(len(free), demand.footprint.n_pieces)
            where = "the GPU" if len(free) == 1 else f"each of {n_gpus} GPUs"
            return (
                f"the data does not fit: it needs {format_bytes(demand.footprint.each(n_gpus))} "
                f"on {where}, and {format_bytes(free[n_gpus - 1])} is free"
            )
        # A worker that has a GPU and cannot use it says more than one that has none.
        ranked = sorted(self._surveys.items(), key=lambda item: (not item[1].gpus, item[0]))
        address, problem = next(((a, s.problem) for a, s in ranked if s.problem), ("", None))
        if problem is None:
            return "no worker answers"
        return f"on worker {address}, {problem}" if self._executor.remote else problem

    def _refuse(self, reason: str) -> None:
        if self.insists:
            raise DeviceError(
                f"device='cuda' needs a usable GPU, but {reason}. To use the CPU where there "
                "is none, use device='auto'."
            )
        self.reason = reason


def _claim(ordinals: dict[str, int], dask_worker: Any = None) -> int | str | None:
    address = get_address(dask_worker) if dask_worker else next(iter(ordinals))
    return probe.claim(ordinals[address]) if address in ordinals else None
