"""Fit each family on a cluster and on threads. This runs on a test host, as the client."""

from __future__ import annotations

import json
import sys

from dask.distributed import Client

from pipelines.survival.families import FAMILIES


def main(address: str, worker_count: str, work: str) -> None:
    """``work`` is JSON: a list of family, rows and rounds. Print a record for each."""
    records = []
    for name, n_rows, n_rounds in json.loads(work):
        family = FAMILIES[name]
        # Word vectors repeat exactly only for a given shard count.
        options = {"n_shards": int(worker_count)} if name in ("word2vec", "glove") else {}
        expected = family.train(n_rows, n_rounds, **options)
        with Client(address, timeout=120) as client:
            client.wait_for_workers(int(worker_count))
            actual = family.train(n_rows, n_rounds, **options)
        seconds = float(actual.report.rounds["seconds"][1:].median())
        records.append({"round_seconds": seconds, "is_same": family.agrees(actual, expected)})
    print(json.dumps(records))


if __name__ == "__main__":
    main(*sys.argv[1:])
