"""Set the report's count of bytes beside the network's. This runs on a test host, as the client."""

from __future__ import annotations

import json
import sys

from dask.distributed import Client

from pipelines.survival.families import FAMILIES
from pipelines.survival.hosts import count_sent


def main(address: str, work: str, *counter_files: str) -> None:
    """``work`` is JSON: a list of family, rows, rounds, and whether to go direct to the workers."""
    files, found = [*counter_files, "/proc/self/net/dev"], []
    for name, n_rows, n_rounds, direct in json.loads(work):
        with Client(address, direct_to_workers=direct, timeout=120) as client:
            client.wait_for_workers(2)
            family = FAMILIES[name]
            family.train(1000, 1)  # idle hosts chatter too, so compile the kernels first
            before = count_sent(files)
            fit = family.train(n_rows, n_rounds)
            found.append([fit.report.bytes_moved + fit.load_bytes, count_sent(files) - before])
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
