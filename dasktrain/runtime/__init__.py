"""The only code that imports distributed, persists or scatters. Models import from here alone.

The interface is five ideas: ``ShardedData`` at a ``StorageLevel``, ``Scope``, the collectives,
``run_training_loop`` and ``Executor``. The other names load input, or are arguments of those.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dasktrain import _parse_exports

# Each is imported on first use, so that a worker's handshake does not load the whole runtime.
if TYPE_CHECKING:
    from dasktrain.runtime.cached import CachedDataset as CachedDataset
    from dasktrain.runtime.chunk_map import map_chunks as map_chunks
    from dasktrain.runtime.collectives import broadcast as broadcast
    from dasktrain.runtime.collectives import tree_reduce as tree_reduce
    from dasktrain.runtime.collectives import update_and_reduce as update_and_reduce
    from dasktrain.runtime.communicator import Communicator as Communicator
    from dasktrain.runtime.device import Demand as Demand
    from dasktrain.runtime.executor import Executor as Executor
    from dasktrain.runtime.pieces import Field as Field
    from dasktrain.runtime.recovery import run_in_scope as run_in_scope
    from dasktrain.runtime.routing import RoutingTable as RoutingTable
    from dasktrain.runtime.scope import Scope as Scope
    from dasktrain.runtime.sharded import ShardedData as ShardedData
    from dasktrain.runtime.sharded import StorageLevel as StorageLevel
    from dasktrain.runtime.shards import Loader as Loader
    from dasktrain.runtime.shards import Shards as Shards
    from dasktrain.runtime.shuffle import all_to_all as all_to_all
    from dasktrain.runtime.training import IterationResult as IterationResult
    from dasktrain.runtime.training import run_training_loop as run_training_loop

_MODULES_BY_EXPORT = _parse_exports(__spec__)
__all__ = sorted(_MODULES_BY_EXPORT)


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_EXPORT:
        raise AttributeError(f"module 'dasktrain.runtime' has no attribute {name!r}")
    return getattr(import_module(_MODULES_BY_EXPORT[name]), name)
