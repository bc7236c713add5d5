"""The process that the harness kills: one fit, which prints the number of each round."""

from __future__ import annotations

import sys
import time
from typing import Any

from dask.distributed import Client

from pipelines.survival.families import FAMILIES


def main(address: str, name: str, n_rows: str, n_rounds: str, folder: str, last: str) -> None:
    def callback(record: Any) -> None:
        print(record.round, flush=True)
        if record.round == int(last):  # so that it cannot finish before the signal comes
            time.sleep(60)

    with Client(address):
        FAMILIES[name].train(int(n_rows), int(n_rounds), callback=callback, checkpoint_dir=folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
