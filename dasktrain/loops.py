"""``Scope``: persist, release and checkpoint, for users' own loops on Dask arrays."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import GraphNode, Task, TaskRef

from dasktrain import base
from dasktrain.hashing import digest
from dasktrain.runtime import ShardedData
from dasktrain.runtime import scope as runtime
from dasktrain.runtime.dask_compat import has_annotations, layered, optimize_graph
from dasktrain.runtime.executor import TaskGraph, same
from dasktrain.runtime.interrupts import tidy_termination
from dasktrain.runtime.recovery import retry_on_worker_loss
from dasktrain.runtime.snapshot import Checkpoint, Snapshot


@dataclass(frozen=True)
class _Held:
    """``age`` counts the rounds of its lineage, which starts from the ``deposits``."""

    parts: ShardedData
    age: int
    deposits: frozenset[str]


class Scope:
    """Owns the Dask arrays of a loop, so that its last round costs what its first does.

    Use it in a ``with`` block, which frees all that it still holds, however the block ends.

    Parameters
    ----------
    checkpoint_dir : path or URL, optional
        Where ``checkpoint`` saves, and ``resume`` looks.
    cut_every : int
        An array this many rounds from the last cut passes through the client, and starts a new
        lineage. Until the next, the scheduler has a copy from which Dask can make it again.

    Examples
    --------
    >>> import dask.array as da, dasktrain as dt
    >>> with dt.Scope() as scope:
    ...     x = scope.persist(da.zeros(4, chunks=2))
    ...     for _ in range(50):
    ...         new = scope.persist(x + 1)
    ...         scope.release(x)
    ...         x = new
    ...     x.compute().tolist()
    [50.0, 50.0, 50.0, 50.0]
    """

    def __init__(
        self, checkpoint_dir: str | os.PathLike[str] | None = None, *, cut_every: int = 10
    ) -> None:
        rules = {"cut_every": base.COUNT}
        base.check_arguments("Scope", rules, checkpoint_dir=checkpoint_dir, cut_every=cut_every)
        self._folder, self._cut_every = checkpoint_dir, cut_every
        self._stack = ExitStack()
        self._open: runtime.Scope | None = None
        self._held: dict[str, _Held] = {}
        self._deposits: set[str] = set()
        self._checkpoint: Checkpoint | None = None
        #: The last state that was named, which stays held until it is saved or another is.
        self._unsaved: tuple[int, list[tuple[Any, _Held]]] | None = None
        self._lingering: list[_Held] = []
        self._n_resumed: int | None = None

    def __enter__(self) -> Self:
        if self._open is not None:
            raise ValueError("This Scope is already open.")
        if self._folder is not None:
            self._stack.enter_context(tidy_termination())
        self._open = self._stack.enter_context(runtime.open_scope())
        self._stack.callback(self._tidy, self._open)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if self._checkpoint is not None and kind is None:
                self._checkpoint.remove()
            elif self._checkpoint is not None:
                with suppress(Exception):  # the last checkpoint stands
                    self._save()
        finally:
            self._open = self._checkpoint = self._unsaved = self._n_resumed = None
            self._held.clear()
            self._lingering.clear()
            self._stack.close()

    @property
    def _scope(self) -> runtime.Scope:
        if self._open is None:
            raise ValueError("A Scope works only inside its with block.")
        return self._open

    def persist(self, *arrays: da.Array) -> Any:
        """Compute some arrays together, wait, and hold them. Return the one, or a tuple of them."""
        if not arrays or not all(isinstance(array, da.Array) for array in arrays):
            kinds = [type(array).__name__ for array in arrays]
            raise ValueError(f"persist takes one or more Dask arrays, and got {kinds}.")
        keys = [list(flatten(array.__dask_keys__())) for array in arrays]
        graph = HighLevelGraph.merge(*(array.dask for array in arrays))
        tasks, chunks = self._renamed(optimize_graph(graph, list(flatten(keys))), keys)
        parents = [self._parents(array.dask) for array in arrays]
        made = list(map(self._cut_if_old, self._hold(arrays, chunks, parents, tasks)))
        return made[0] if len(made) == 1 else tuple(made)

    def release(self, *arrays: da.Array) -> None:
        """Free arrays that ``persist`` returned. Those that were made from them live on."""
        for array in arrays:
            self._lingering.append(self._find(array, "release"))
            del self._held[array.name]
        self._tidy(self._scope)

    def resume(self, *arrays: da.Array, settings: Any = None) -> tuple[Any, ...]:
        """Return the rounds done and the persisted state: a checkpoint's, or else 0 and ``arrays``.

        A checkpoint belongs to these first arrays, to all that the scope already holds, and to the
        ``settings``, where you put whatever else decides the result.
        """
        first = self.persist(*arrays)
        state, self._n_resumed = list(first) if len(arrays) > 1 else [first], len(arrays)
        if self._folder is None:
            return 0, *state
        metas = map(meta_from_array, state)
        if any(type(meta) is not np.ndarray or meta.dtype.hasobject for meta in metas):
            raise ValueError("A checkpoint holds only dense arrays of numbers.")
        calls = [(_digest, TaskRef(key)) for held in self._held.values() for key in held.parts.keys]
        digests = self._retry(lambda: self._scope.gather(self._scope.persist("digest", calls)))
        self._checkpoint = Checkpoint(self._folder, f"Scope {tokenize(settings)} {digests}")
        if (saved := self._checkpoint.read()).state is None:
            return 0, *state
        self.release(*state)
        return saved.n_rounds, *(self._from_chunks(*own) for own in saved.state["arrays"])

    def checkpoint(self, n_rounds: int, *arrays: da.Array) -> None:
        """Name the state after so many rounds. It is saved at intervals, and on an exception."""
        if len(arrays) != self._n_resumed:
            raise ValueError("Call resume before the loop, and give checkpoint as many arrays.")
        state = [(array.chunks, self._find(array, "checkpoint")) for array in arrays]
        if self._checkpoint is not None:
            self._unsaved = int(n_rounds), state
            if self._checkpoint.is_due():
                self._save()
            self._tidy(self._scope)

    def _save(self) -> None:
        assert self._checkpoint is not None
        if self._unsaved is not None:
            n_rounds, named = self._unsaved
            state = {"arrays": [(chunks, self._gather(held)) for chunks, held in named]}
            self._checkpoint.write(Snapshot(n_rounds, state))
            self._unsaved = None

    def _find(self, array: Any, method: str) -> _Held:
        if (held := self._held.get(getattr(array, "name", ""))) is None:
            raise ValueError(f"{method} takes an array that this scope persisted, and still holds.")
        return held

    def _parents(self, graph: HighLevelGraph) -> list[_Held]:
        plain = [layer for layer in graph.layers.values() if isinstance(layer, MaterializedLayer)]
        names = {key[0] for layer in plain for key in layer if isinstance(key, tuple)}
        ours = [name for name in names if str(name).startswith(self._prefix)]
        if not self._held.keys() >= set(ours):
            raise ValueError(
                "This array is made from one that was released. Persist the new state first, and "
                "then release the old."
            )
        return [self._held[name] for name in ours]

    @property
    def _prefix(self) -> str:
        return f"dasktrain-array-{self._scope.token}"

    def _renamed(self, graph: Any, keys: list[list[Any]]) -> tuple[Any, list[list[TaskRef]]]:
        """Give every round's tasks one name, as the scheduler keeps a record of each for ever."""
        if has_annotations(graph):  # which belong to its layers
            return graph, [list(map(TaskRef, each)) for each in keys]
        label, serial, names = f"dasktrain-step-{self._scope.token}", next(self._scope.serials), {}
        tasks = dict(graph)
        # Dask's peer-to-peer rechunking finds its tasks by their names.
        if all(
            isinstance(t, GraphNode | TaskRef) and "barrier" not in str(k) for k, t in tasks.items()
        ):
            own = (
                k for k, t in tasks.items() if isinstance(t, GraphNode) and k not in t.dependencies
            )
            names = {key: (label, serial, i) for i, key in enumerate(own)}
            tasks |= {new: tasks.pop(key).substitute(names, key=new) for key, new in names.items()}
        return layered(tasks), [[TaskRef(names.get(key, key)) for key in each] for each in keys]

    def _hold(
        self, like: Sequence[da.Array], chunks: Sequence[Any], parents: Any, graph: Any = None
    ) -> list[da.Array]:
        scope, made = self._scope, []

        def attempt() -> list[ShardedData]:
            label, serial = f"dasktrain-kept-{scope.token}", next(scope.serials)
            keys = [
                [(label, serial, a, i) for i in range(len(own))] for a, own in enumerate(chunks)
            ]
            pairs = zip(chain(*keys), chain(*chunks), strict=True)
            tasks = {key: Task(key, same, chunk) for key, chunk in pairs}
            with scope.open_child_scope() as lasting:
                owned = list(map(scope.track_keys, keys))
                scope.executor.submit(TaskGraph(tasks, list(tasks), {}, base=graph))
                scope.executor.wait(list(tasks))
                lasting += owned
            return owned

        for array, before, parts in zip(
            like, parents, retry_on_worker_loss(scope, attempt), strict=True
        ):
            name, age = (
                f"{self._prefix}-{next(scope.serials)}",
                max((h.age for h in before), default=0),
            )
            self._held[name] = _Held(
                parts, age + 1, frozenset().union(*(h.deposits for h in before))
            )
            keys = [(name, *index) for index in np.ndindex(array.numblocks)]
            pairs = zip(keys, scope.executor.handles(parts.keys), strict=True)
            tasks = {key: Task(key, same, handle) for key, handle in pairs}
            made.append(da.Array(tasks, name, array.chunks, meta=array))
        return made

    def _cut_if_old(self, array: da.Array) -> da.Array:
        if self._held[array.name].age <= self._cut_every or not self._scope.executor.remote:
            return array  # threads keep no lineage
        fresh = self._send(array, self._gather(self._held[array.name]))
        self.release(array)
        return fresh

    def _send(self, like: da.Array, values: list[Any]) -> da.Array:
        self._deposits.update(names := [self._scope.name("copy") for _ in values])
        chunks, origin = (
            self._scope.executor.deposit(names, values),
            _Held(ShardedData([], []), 0, frozenset(names)),
        )
        return self._hold([like], [chunks], [[origin]])[0]

    def _tidy(self, scope: runtime.Scope) -> None:
        """Let go of what was released, and of the copies that no lineage starts from."""
        named = [held for _, held in self._unsaved[1]] if self._unsaved else []
        scope.release(*(held.parts for held in self._lingering if held not in named))
        self._lingering = [held for held in self._lingering if held in named]
        scope.executor.flush()
        needed = (held.deposits for held in [*self._held.values(), *named])
        scope.executor.withdraw(unused := self._deposits.difference(*needed))
        self._deposits -= unused

    def _from_chunks(self, chunks: Any, values: list[np.ndarray]) -> da.Array:
        blank = {("blank", *index): None for index in np.ndindex(*map(len, chunks))}
        return self._send(
            da.Array(blank, "blank", chunks, dtype=np.asarray(values[0]).dtype), values
        )

    def _gather(self, held: _Held) -> list[Any]:
        return self._retry(lambda: self._scope.gather(held.parts))

    def _retry(self, step: Any) -> Any:
        def attempt() -> Any:
            with self._scope.open_child_scope():
                return step()

        return retry_on_worker_loss(self._scope, attempt)


def _digest(chunk: Any) -> str:
    plain = type(chunk) is np.ndarray and not chunk.dtype.hasobject
    return digest(chunk) if plain else tokenize(chunk)
