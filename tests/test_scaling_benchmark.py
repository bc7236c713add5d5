import json

import numpy as np
import pytest
from click.testing import CliRunner

from pipelines.benchmarks import large_jobs, scaling
from pipelines.benchmarks.scaling_run import split_seconds

OPTIONS = ["lbfgs", "--scale", "0.0002", "--repeats", "1", "--parallelism", "1", "2"]


def test_too_few_cores_give_a_labelled_projection(tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "CPU_COUNT", 1)
    output_path = tmp_path / "runs.jsonl"
    result = CliRunner().invoke(scaling.main, [*OPTIONS, "--output", str(output_path)])
    assert result.exit_code == 0, result.output
    assert "| projected, at scale 0.0002 |" in result.output
    baseline, parallel = map(json.loads, output_path.read_text().splitlines())
    assert [(run["executor"], run["n_rounds"]) for run in (baseline, parallel)] == [
        ("workers", 10)
    ] * 2
    assert baseline["quality"] == pytest.approx(parallel["quality"])
    assert parallel["round_bytes"] > 1000


def test_a_timeout_is_reported_and_fails_the_command():
    options = [*OPTIONS, "--executor", "workers", "--timeout", "0.01"]
    result = CliRunner().invoke(scaling.main, options)
    assert (result.exit_code, result.output.count("timeout after 0.01 s")) == (1, 2)


def test_projection_adds_the_client_and_the_busiest_worker_less_their_idle_rates():
    cpu_seconds, idle_rates = np.array([3.0, 6.0, 5.5]), np.array([0.1, 0.2, 0.05])
    assert split_seconds(cpu_seconds, idle_rates, wall_seconds=10) == pytest.approx(
        {
            "seconds": 2 + 5,
            "client_seconds": 2,
            "busiest_worker_seconds": 5,
            "total_worker_seconds": 4 + 5,
        }
    )


def test_a_large_jobs_loading_follows_its_rows_and_its_rounds_follow_its_workers():
    record = {"scale": 1, "n_rounds": 5, "round_bytes": 1.25e7}
    record |= {"busiest_worker_seconds": 6, "client_seconds": 1.4}
    record["later_rounds"] = {"busiest_worker_seconds": 4, "client_seconds": 0.4}
    job, stage = large_jobs.Job("", 32, 5, ()), large_jobs.Stage("trees", 10, round_count=101)
    expected = [(2 + 100) * 10 / 2 / 5, 101 * 0.01, 1 * 10 + 100 * 0.1 * 2]
    assert large_jobs.project_stage(job, stage, record) == pytest.approx(expected)
