"""What the client's host runs: it fills the store, runs each script, and prints what came of it."""

import importlib
import json
import sys
from pathlib import Path

import fsspec
from distributed import Client

import dasktrain as dt
from pipelines.benchmarks import click_logs
from tests.embedding.texts import as_text, topics
from tests.helpers import eventually, planted

SCRIPTS = {
    "linear_model": ["rows.svm.gz"],
    "click_through": ["clicks", "--n-estimators", "4", "--max-depth", "2"],
    "word_vectors": ["text", "--vector-size", "20", "--epochs", "2"],
    "recommender": ["ratings.csv", "--n-factors", "4", "--implicit"],
    "page_rank": ["edges.csv", "--tol", "1e-3"],
}


def fill_store():
    dt.write_svmlight(*planted(), "rows.svm.gz")
    click_logs.write(Path("clicks"), 2000)
    Path("text").write_text(as_text(topics(800)))
    dt.make_ratings(2000, 100, 50).compute().to_csv("ratings.csv", index=False)
    dt.make_web(500, 100).compute().to_csv("edges.csv", index=False)
    store = fsspec.filesystem("s3")
    store.mkdir("bucket")
    for file, *_ in SCRIPTS.values():
        store.put_file(file, f"bucket/data/{file}")
    return store


def run(name, *arguments):
    try:
        importlib.import_module(f"pipelines.{name}").main(list(arguments))
    except SystemExit as end:
        return end.code
    return 0


def refusal(path):
    try:
        dt.read_svmlight(path)
    except FileNotFoundError as error:
        return str(error)


def resumed_from_the_store():
    X, y = dt.read_svmlight("s3://bucket/data/rows.svm.gz", blocksize=2000)
    model = dt.SGDClassifier(max_steps=6, tol=None, checkpoint_dir="s3://bucket/checkpoints")
    try:
        model.fit(X, y, callback=lambda record: 1 / (record.round - 3))
    except ZeroDivisionError:
        return model.fit(X, y).report_.resumed_from


def main(scheduler):
    with Client(scheduler, timeout=120) as client:
        client.wait_for_workers(2, timeout=120)
    store, found = fill_store(), {}
    for name, (file, *options) in SCRIPTS.items():
        where = ["--output", f"s3://bucket/{name}", "--scheduler", scheduler]
        found[name] = run(name, f"s3://bucket/data/{file}", *options, *where)
    with Client(scheduler) as client:
        found["unseen"] = refusal("rows.svm.gz")
        client.run(lambda: Path("rows.svm.gz").write_text("an older copy"))
        found["stale"] = refusal("rows.svm.gz")
        found["resumed_from"] = resumed_from_the_store()
        tasks = lambda dask_scheduler: len(dask_scheduler.tasks)  # noqa: E731
        found["tidy"] = eventually(lambda: not client.run_on_scheduler(tasks))
    store.invalidate_cache()
    found["files"] = [path for path in store.find("bucket") if "/data/" not in path]
    found["accuracy"] = dt.load("s3://bucket/linear_model/model.dt").score(*planted())
    Path("found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
