"""The collectives that the client calls. Those between workers are methods of ``Communicator``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dasktrain.runtime.reduction import Combine, reduce_groups
from dasktrain.runtime.scope import Scope
from dasktrain.runtime.sharded import ShardedData
from dasktrain.sums import add


def broadcast(scope: Scope, value: Any) -> ShardedData:
    """Persist a value whose ``ref(0)`` any task may read. It travels once to each worker."""
    return scope.scatter([value])


def tree_reduce(
    scope: Scope,
    chunk: Callable[..., Any],
    *inputs: ShardedData,
    args: tuple[Any, ...] = (),
    combine: Combine = add,
    depth: int = 2,
) -> Any:
    """Compute ``chunk(*values, *args)`` for each shard, and ``combine`` the results up a tree.

    ``args`` are broadcast, and one result comes back to the client. The tree has at most ``depth``
    levels above the workers' own merges.
    """
    refs = [list(map(data.ref, range(len(data)))) for data in inputs]
    addresses = inputs[0].addresses
    return reduce_groups(scope, chunk, refs, addresses, args, combine, depth, 0)[1]


def update_and_reduce(
    scope: Scope,
    chunk: Callable[..., Any],
    *inputs: ShardedData,
    args: tuple[Any, ...],
    depth: int = 2,
) -> tuple[ShardedData, Any]:
    """As ``tree_reduce``, for a ``chunk`` that returns a new state and then its partial result.

    The state is persisted in the same round trip. It has no lineage to the previous state, so the
    scheduler forgets each round. If it is lost, the algorithm starts again from its snapshot.
    """
    refs, addresses = list(map(scope.refs, inputs)), inputs[0].addresses
    outputs, total = reduce_groups(scope, chunk, refs, addresses, args, add, depth, 1)
    return outputs[0], total
