"""The subprocess that times one workload of the scaling benchmark, and prints its record."""

from __future__ import annotations

import json
import socket
import struct
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import dask
import numpy as np
import psutil
from dask.distributed import Client, wait
from distributed.utils import get_mp_context

from pipelines.benchmarks.harness import Setup, resident_bytes
from pipelines.benchmarks.scaling_fits import WORKLOADS, Workload
from pipelines.local import local_client

_IDLE_SAMPLE_SECONDS = 3.0
# In Linux's struct tcp_info, these are tcpi_bytes_acked and tcpi_bytes_received.
_TCP_BYTE_COUNTS = "120x2Q"
# Traffic is counted from the end of the first of these rounds to the end of the second.
_TRAFFIC_ROUNDS = (1, 3)
# These timers are most of the idle rates. A projection subtracts those, and their noise with them.
_SLOW_TIMERS = {
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "2s",
    "distributed.worker.memory.monitor-interval": "1s",
}


def load_data(workload: Workload, setup: Setup, client: Client | None) -> tuple[Any, ...]:
    data = dask.persist(*workload.make_data(setup), traverse=False)
    if client is not None:
        wait([value for value in data if dask.is_dask_collection(value)])
    return data


def read_cpu_seconds(client: Client) -> np.ndarray:
    """Return the CPU time of this process, which includes the scheduler, then of each worker."""
    worker_seconds = client.run(time.process_time)
    return np.array([time.process_time(), *map(worker_seconds.get, sorted(worker_seconds))])


def measure_idle_rates(client: Client) -> np.ndarray:
    before, start = read_cpu_seconds(client), time.perf_counter()
    time.sleep(_IDLE_SAMPLE_SECONDS)
    return (read_cpu_seconds(client) - before) / (time.perf_counter() - start)


def split_seconds(
    cpu_seconds: np.ndarray, idle_rates: np.ndarray, wall_seconds: float
) -> dict[str, float]:
    """Return busy CPU times. ``seconds``, the projection, adds client and busiest worker."""
    client, *workers = np.maximum(cpu_seconds - idle_rates * wall_seconds, 0).tolist()
    return {
        "seconds": client + max(workers),
        "client_seconds": client,
        "busiest_worker_seconds": max(workers),
        "total_worker_seconds": sum(workers),
    }


def count_tcp_bytes() -> int:
    """Return the bytes that this process has sent and received on its open connections."""
    total = 0
    for connection in psutil.Process().net_connections("tcp") if sys.platform == "linux" else ():
        with (
            suppress(OSError),
            socket.fromfd(connection.fd, connection.family, connection.type) as copy,
        ):
            info = copy.getsockopt(
                socket.IPPROTO_TCP, socket.TCP_INFO, struct.calcsize(_TCP_BYTE_COUNTS)
            )
            total += sum(struct.unpack(_TCP_BYTE_COUNTS, info))
    return total


class RoundProbe:
    """A fit's callback, which samples the workers' traffic, and the CPU times after round 1."""

    def __init__(self, client: Client | None) -> None:
        self._client = client
        self._samples: list[dict[str, int]] = []
        self.first_round_end: tuple[np.ndarray, float] | None = None

    def __call__(self, record: Any) -> None:
        if self._client is not None and record.round in _TRAFFIC_ROUNDS:
            self._samples.append(self._client.run(count_tcp_bytes))
            if record.round == 1:
                self.first_round_end = read_cpu_seconds(self._client), time.perf_counter()

    def get_max_bytes(self) -> float | None:
        if len(self._samples) < 2:
            return None
        (before, after), (first, last) = self._samples, _TRAFFIC_ROUNDS
        return max(after[address] - before[address] for address in before) / (last - first)


def time_fit(
    workload: Workload, setup: Setup, executor: str, parallelism: int, projected: bool
) -> dict[str, Any]:
    """Time one fit on ``parallelism`` single-threaded workers, or threads."""
    with ExitStack() as stack:
        client = None
        if executor == "workers":
            stack.enter_context(dask.config.set(_SLOW_TIMERS if projected else {}))
            client = stack.enter_context(local_client(parallelism, host="127.0.0.1"))
        else:
            stack.enter_context(dask.config.set(num_workers=parallelism))
        # One shard per worker, so that every worker loads the kernels.
        warm_up = Setup(setup.scratch / "warm-up", scale=min(setup.scale, workload.warm_up_scale))
        warm_up.scratch.mkdir(exist_ok=True)
        workload.fit(*load_data(workload, warm_up, client), n_shards=parallelism)
        data, probe = load_data(workload, setup, client), RoundProbe(client)
        if projected:
            idle_rates, cpu_seconds = measure_idle_rates(client), read_cpu_seconds(client)
        start = time.perf_counter()
        result = workload.fit(*data, callback=probe)
        seconds = time.perf_counter() - start
        record: dict[str, Any] = {"seconds": seconds, "wall_seconds": seconds}
        if projected:
            final_seconds = read_cpu_seconds(client)
            record |= split_seconds(final_seconds - cpu_seconds, idle_rates, seconds)
            if probe.first_round_end:
                cpu_seconds, moment = probe.first_round_end
                elapsed = final_seconds - cpu_seconds, idle_rates, start + seconds - moment
                record["later_rounds"] = split_seconds(*elapsed)
        record["final_resident_bytes"] = resident_bytes()
        record["round_bytes"] = probe.get_max_bytes()
        record["quality"] = workload.compute_quality(result, setup)
    if report := getattr(result, "report_", None):
        record |= {
            "round_seconds": float(report.rounds["seconds"].sum()),
            "n_rounds": len(report.rounds),
            "n_shards": report.n_shards,
            "spilled_bytes": report.spilled_bytes,
            "report": str(report),
        }
    return record


def main(request: dict[str, Any]) -> None:
    # Forked from a process that has the libraries loaded, workers start much sooner.
    dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
    get_mp_context().set_forkserver_preload(["distributed", "pipelines.benchmarks.scaling_fits"])
    datasets = request["datasets"] and Path(request["datasets"])
    setup = Setup(Path(request["scratch"]), datasets, request["scale"])
    options = {name: request[name] for name in ("executor", "parallelism", "projected")}
    print(json.dumps(time_fit(WORKLOADS[request["fit"]], setup, **options)))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
