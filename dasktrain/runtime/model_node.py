"""Put a model in a lazy graph, without sending a large one again with every compute."""

from __future__ import annotations

import sys
import uuid
from typing import Any

import cloudpickle
import dask
from dask.delayed import Delayed
from dask.task_spec import Alias, DataNode

from dasktrain.runtime import dask_compat

_MAX_INLINE_BYTES = 2**20


class _SubmittedNode(DataNode):
    """A value that a cluster also holds as ``future``. That client sends an alias in its place.

    Any other scheduler or client gets the value, so the graph still runs after the client closes.
    """

    __slots__ = ("future",)
    #: Fused into another task, the alias would be a dependency that the scheduler cannot see.
    block_fusion = True

    def __reduce__(self) -> tuple[Any, ...]:
        is_held = self.future.status not in ("cancelled", "error")
        if is_held and dask_compat.is_submitted_by(self.future.client):
            return Alias, (self.key, self.future.key)
        return DataNode, (self.key, self.value)


def make_model_node(model: Any) -> DataNode:
    """Return a keyed graph node for ``model``, which then travels once to each worker."""
    name, client = f"dasktrain-model-{uuid.uuid4().hex}", _get_client()
    if client is None or _count_pickled_bytes(model) <= _MAX_INLINE_BYTES:
        return DataNode(name, model)
    node, key = _SubmittedNode(name, model), f"dasktrain-submitted-{name}"
    # Scattered, the model would be lost with its worker. As a task, the scheduler keeps a copy.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": sys.maxsize}):
        node.future = client.get({key: DataNode(key, model)}, key, sync=False)
    return node


def make_delayed_model(model: Any) -> Delayed:
    """As ``make_model_node``, for an argument of ``delayed`` or ``map_partitions``."""
    node = make_model_node(model)
    return Delayed(node.key, {node.key: node})


def _get_client() -> Any:
    """Return the running client that ``compute`` would use, or None."""
    if (distributed := sys.modules.get("distributed")) is None:
        return None
    try:
        client = distributed.Client.current()
    except ValueError:
        return None
    return client if client.status == "running" else None


def _count_pickled_bytes(value: Any) -> int:
    buffers: list[Any] = []  # arrays are not copied
    header = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return len(header) + sum(memoryview(buffer).nbytes for buffer in buffers)
