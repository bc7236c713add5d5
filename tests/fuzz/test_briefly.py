"""The fuzzers, on the same few inputs every time."""

import importlib

import pytest
from hypothesis import HealthCheck, given, settings

from tests.fuzz.inputs import TARGETS, quietly


@pytest.mark.parametrize("name", TARGETS)
def test_any_input_is_read_rightly_or_refused(name, tmp_path):
    target, outcomes = importlib.import_module(f"tests.fuzz.{name}"), set()

    @settings(
        max_examples=50,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(target.CASES)
    def attempt(case):
        outcomes.add(target.check(case, tmp_path).split()[-1])

    with quietly():
        attempt()
    assert "refused" in outcomes
    assert outcomes & {"read", "used"}
