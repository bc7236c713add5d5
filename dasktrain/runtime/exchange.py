"""A worker's side of ``all_to_all``. It derives its sends and receives from the step's plan."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.sizeof import sizeof

from dasktrain.runtime.communicator import Communicator
from dasktrain.sums import add

#: Messages by the index of their exchange and their group, and then by sender.
_Outbox = dict[tuple[int, int], dict[int, Any]]


@dataclass(frozen=True)
class Exchange:
    """The messages from the shards of some ``inputs`` of a step to *groups* of receiving shards.

    The fields are those of a ``Source``, but ``groups`` has only this step's receivers, and the
    rows of ``links`` are packed bits.
    """

    pack: Callable[..., list[Any]]
    inputs: Sequence[int]
    groups: np.ndarray
    links: np.ndarray | None = None
    combine: Callable[..., Any] | None = None
    is_on_disk: bool = False


@dataclass(frozen=True)
class ShuffleStep:
    """The function of a ``Communicator`` step, whose first input has the receivers' indices."""

    exchanges: Sequence[Exchange]
    inputs: Sequence[int]
    function: Callable[..., Any]
    reply: tuple[Exchange, Callable[..., Any]] | None
    output_count: int

    def __call__(self, communicator: Communicator, *data_and_args: Any) -> Any:
        """Return the local shards' outputs, then their partial sum and the outputs' sizes."""
        *data, args = data_and_args
        shards = list(data[0].values())

        def call(function: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
            def call_shard(row: tuple[Any, ...]) -> Any:
                return function(*row, *(data[index][row[0]] for index in self.inputs), *args)

            return communicator.map(call_shard, zip(shards, *columns, strict=True))

        results = call(self.function, *_exchange(communicator, "request", self.exchanges, data))
        if self.reply is not None:
            exchange, finish = self.reply
            intermediates = [dict(zip(shards, results, strict=True))]
            inboxes = _exchange(communicator, "reply", [exchange], intermediates)
            results = call(finish, *inboxes, results)
        outputs = [[result[column] for result in results] for column in range(self.output_count)]
        sizes = [list(map(sizeof, result[:-1])) for result in results]
        partial = add([result[-1] for result in results]), list(zip(shards, sizes, strict=True))
        return (*outputs, partial) if outputs else partial


def _exchange(
    communicator: Communicator,
    phase: str,
    exchanges: Sequence[Exchange],
    data: Sequence[Mapping[int, Any]],
) -> list[list[Any]]:
    """Return each exchange's inbox for each local shard. A worker sends a peer one message."""
    rank, receiver_ranks = communicator.rank, np.array(communicator.shard_ranks[0])
    outboxes: dict[int, _Outbox] = defaultdict(dict)
    peers: set[int] = set()
    for index, exchange in enumerate(exchanges):
        sender_ranks = np.array(communicator.shard_ranks[exchange.inputs[0]])
        packed = _pack(communicator, exchange, [data[i] for i in exchange.inputs])
        for target, group in zip(receiver_ranks.tolist(), exchange.groups.tolist(), strict=True):
            if group in packed:
                outboxes[target][index, group] = packed[group]
        links = _get_links(exchange, range(len(sender_ranks)))
        is_peer = links[:, exchange.groups[receiver_ranks == rank]].any(axis=1)
        peers.update(sender_ranks[is_peer].tolist())
        del packed
    received = [outboxes.pop(rank, {})]
    # Each rank starts with its successor, so that the first sends go to different workers.
    for target in sorted(outboxes, key=lambda target: (target < rank, target)):
        communicator.send(target, (phase, rank), outboxes.pop(target))
    received += [communicator.receive((phase, peer)) for peer in peers - {rank}]
    inboxes = []
    for index, exchange in enumerate(exchanges):
        groups, by_group = exchange.groups[receiver_ranks == rank].tolist(), {}
        for group in dict.fromkeys(groups):
            messages = {s: m for box in received for s, m in box.get((index, group), {}).items()}
            inbox = [messages[sender] for sender in sorted(messages)]
            by_group[group] = (
                exchange.combine(inbox, communicator.map) if exchange.combine else inbox
            )
        inboxes.append([by_group[group] for group in groups])
    return inboxes


def _get_links(exchange: Exchange, senders: Sequence[int]) -> np.ndarray:
    """Return whether each of ``senders`` has a message for each group."""
    if exchange.links is None:
        return np.ones((len(senders), exchange.groups.max() + 1), bool)
    return np.unpackbits(exchange.links[list(senders)], axis=1).view(bool)


def _pack(
    communicator: Communicator, exchange: Exchange, columns: Sequence[Mapping[int, Any]]
) -> dict[int, dict[int, Any]]:
    """Return the messages of the local senders, by group and then by sender."""
    senders, groups = list(columns[0]), np.unique(exchange.groups)
    links = _get_links(exchange, senders)[:, groups]
    targets = {s: groups[row].tolist() for s, row in zip(senders, links, strict=True) if row.any()}

    def pack(sender: int) -> list[Any]:
        messages = exchange.pack(*(column[sender] for column in columns), targets[sender])
        # A copy lets each file be unmapped before the next, as mapped pages count as memory.
        return copy.deepcopy(messages) if exchange.is_on_disk else messages

    packed: dict[int, dict[int, Any]] = defaultdict(dict)
    for sender, messages in zip(targets, communicator.map(pack, targets), strict=True):
        for group, message in zip(targets[sender], messages, strict=True):
            packed[group][sender] = message
    return packed
