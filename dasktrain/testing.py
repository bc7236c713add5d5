"""A pytest plugin for users' own tests. Installing dasktrain registers it.

pytest imports this at every start, so it loads nothing heavy until a fixture is asked for.
"""

from __future__ import annotations

import inspect
from collections.abc import Generator, Iterator
from typing import Any

import pytest

_CLIENT = "_dasktrain_client"


@pytest.fixture(scope="session")
def dasktrain_cluster_options() -> dict[str, Any]:
    """``LocalCluster``'s arguments. Define a fixture of this name to change them."""
    return {"n_workers": 2, "threads_per_worker": 1}


@pytest.fixture(scope="session")
def dasktrain_cluster(dasktrain_cluster_options: dict[str, Any]) -> Iterator[Any]:
    """A ``LocalCluster`` on loopback, which all the tests share."""
    from dasktrain.runtime.connecting import local_cluster

    with local_cluster(**dasktrain_cluster_options) as cluster:
        yield cluster


@pytest.fixture
def dasktrain_client(dasktrain_cluster: Any, request: pytest.FixtureRequest) -> Iterator[Any]:
    """An active client of that cluster. A test that leaves keys or scratch files on it fails."""
    from dasktrain.runtime.connecting import connect

    with connect(dasktrain_cluster) as client:
        setattr(request.node, _CLIENT, client)
        yield client


def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Look around the test alone, so that what its fixtures hold is not counted against it."""
    if (client := getattr(item, _CLIENT, None)) is None:
        return (yield)
    from dasktrain.runtime.leaks import find_leaks, list_held

    before = list_held(client)
    yield
    if leaked := find_leaks(client, before):
        listed = "".join(f"\n  {name}" for name in leaked[:10]) + "\n  ..." * (len(leaked) > 10)
        pytest.fail(
            f"The test left {len(leaked)} keys or folders on the cluster. Something still refers "
            f"to a persisted collection, a future or an open Graph, or it published a dataset."
            f"{listed}",
            pytrace=False,
        )


# An old pytest, in a project that never asks for these fixtures, must still start.
if "wrapper" in inspect.signature(pytest.hookimpl).parameters:
    pytest.hookimpl(wrapper=True)(pytest_runtest_call)
else:
    del pytest_runtest_call
