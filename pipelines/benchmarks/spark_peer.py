"""Spark's trees and ALS and, through the JVM gateway, SGD and GraphX. Needs the ``bench`` extra."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def start_spark(memory: str) -> Any:
    """Return a session on two local cores, bound to loopback."""
    from pyspark.sql import SparkSession

    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    settings = {
        "spark.master": "local[2]",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": memory,
        "spark.driver.maxResultSize": "0",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    builder: Any = SparkSession.builder
    handler = signal.getsignal(signal.SIGINT)
    spark = builder.config(map=settings).getOrCreate()
    signal.signal(signal.SIGINT, handler)  # Spark's own would outlive it
    spark.sparkContext.setLogLevel("ERROR")
    return spark


def stop_spark(spark: Any) -> None:
    """Stop Spark and its JVM, which would otherwise keep its memory."""
    context = spark.sparkContext
    gateway = context._gateway
    spark.stop()
    gateway.shutdown()
    gateway.proc.stdin.close()
    gateway.proc.wait()
    type(context)._gateway = type(context)._jvm = None


def tree_seconds(path: Path, n_trees: int) -> float:
    """Time one fit of trees of depth 6 on a cached Parquet file, and divide it among them."""
    from pyspark.ml.classification import GBTClassifier
    from pyspark.ml.feature import VectorAssembler

    spark = start_spark("14g")
    try:
        table = spark.read.parquet(str(path))
        assembler = VectorAssembler(inputCols=table.columns[:-1], outputCol="features")
        rows = assembler.transform(table).select("features", "label").cache()
        rows.count()
        trainer = GBTClassifier(maxIter=n_trees, maxDepth=6, maxBins=255, minInstancesPerNode=20)
        start = time.perf_counter()
        trainer.fit(rows)
        return (time.perf_counter() - start) / n_trees
    finally:
        stop_spark(spark)


def als_seconds(path: Path, n_iterations: int, **settings: Any) -> float:
    """Time one fit on a cached Parquet file of ratings, and divide it among its iterations."""
    from pyspark.ml.recommendation import ALS

    spark = start_spark("14g")
    try:
        table = spark.read.parquet(str(path)).cache()
        table.count()
        # Two blocks a side, one for each core, are quicker here than its default of ten.
        trainer = ALS(maxIter=n_iterations, numUserBlocks=2, numItemBlocks=2, **settings)
        start = time.perf_counter()
        trainer.fit(table)
        return (time.perf_counter() - start) / n_iterations
    finally:
        stop_spark(spark)


def als_predictions(train: Path, test: Path, grid: Iterable[tuple[int, float]]) -> list[Any]:
    """Return the test table with a ``prediction``, for each rank and ``regParam``."""
    from pyspark.ml.recommendation import ALS

    spark = start_spark("4g")
    try:
        tables = [spark.read.parquet(str(path)).cache() for path in (train, test)]
        models = (ALS(rank=rank, regParam=penalty, seed=0).fit(tables[0]) for rank, penalty in grid)
        return [model.transform(tables[1]).toPandas() for model in models]
    finally:
        stop_spark(spark)


def pagerank_seconds(path: Path, n_rounds: int) -> float:
    """Time a round of GraphX's PageRank on a cached edge list, as what ``n_rounds`` more add."""
    spark = start_spark("14g")
    try:
        graphx = spark._jvm.org.apache.spark.graphx
        level = spark._jvm.org.apache.spark.storage.StorageLevel.MEMORY_ONLY()
        graph = graphx.GraphLoader.edgeListFile(spark._jsc.sc(), str(path), False, 2, level, level)
        graph.cache().ops().numEdges()
        times = []
        for count in (2, 2, 2 + n_rounds):  # the first warms the JVM
            start = time.perf_counter()
            ranked = graph.ops().staticPageRank(count, 0.15)
            ranked.vertices().count()
            times.append(time.perf_counter() - start)
            ranked.unpersist(True)
        return (times[2] - times[1]) / n_rounds
    finally:
        stop_spark(spark)


class SparkSGD:
    """A local Spark, with a LIBSVM file cached in its memory."""

    def __init__(self, path: Path, n_features: int, n_partitions: int) -> None:
        self._spark = start_spark("14g")
        self._mllib = self._spark._jvm.org.apache.spark.mllib
        context = self._spark._jsc.sc()
        self._rows = self._mllib.util.MLUtils.loadLibSVMFile(
            context, str(path), n_features, n_partitions
        )
        self._rows.cache().count()

    def step_seconds(self, fraction: float) -> float:
        """Time a step as the mean gap between the starts of three steps' jobs."""
        trainer = self._mllib.classification.LogisticRegressionWithSGD(1.0, 3, 0.0, fraction)
        trainer.optimizer().setConvergenceTol(0.0)
        trainer.setValidateData(False)
        trainer.run(self._rows)
        jobs = self._spark._jsc.sc().statusStore().jobsList(None)
        jobs = [jobs.apply(i) for i in range(jobs.size())]
        starts = sorted(
            j.submissionTime().get().getTime() for j in jobs if "treeAggregate" in j.name()
        )
        return (starts[-1] - starts[-3]) / 2000

    def close(self) -> None:
        stop_spark(self._spark)
