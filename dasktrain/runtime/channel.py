"""A scope's *channel* on each worker: a thread pool, a mailbox, and streams to the other workers.

A stream is a Dask connection to a worker's own server, with no reply to each message. A Dask actor
would serve too, but Dask refuses to retire a worker that holds one. Nothing that must survive a
step is ever stored in a channel.
"""

from __future__ import annotations

import asyncio
import contextvars
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from dask.task_spec import Task

from dasktrain.errors import ShardLostError, WorkerLostError
from dasktrain.runtime import dask_compat
from dasktrain.runtime.executor import Executor, Key, TaskGraph
from dasktrain.runtime.probe import current_worker

_POLL_SECONDS = 0.1

#: A name that the scope's channels share, and a worker's address.
ChannelId = tuple[str, str]
_channels: dict[ChannelId, Channel] = {}


class Channel:
    """The worker's side. It is created by a task, and closes when Dask forgets that task's key."""

    def __init__(self, channel_id: ChannelId, thread_count: int) -> None:
        (self._name, self.address), self.thread_count = channel_id, thread_count
        self.worker = current_worker()
        self._context = contextvars.copy_context()  # which makes get_worker() work in our threads
        self._pool = ThreadPoolExecutor(thread_count, "dasktrain-shard")
        self._streams: dict[str, asyncio.Task[Any]] = {}
        self._write_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._writes: set[asyncio.Task[None]] = set()
        self._unsent_count = 0
        self._mailbox: dict[Hashable, Any] = {}
        # Two conditions, so that finishing a write does not wake a thread that waits to receive.
        lock = threading.RLock()
        self._received, self._sent = threading.Condition(lock), threading.Condition(lock)
        self._last_serial = -1
        self._last_error: Exception | None = None
        #: What broke the stream to or from a worker, by its address.
        self._errors: dict[str, BaseException] = {}

    @property
    def is_closed(self) -> bool:
        return self.address in self._errors

    @contextmanager
    def run_once(self, serial: int) -> Iterator[None]:
        """Refuse to repeat a step, as Dask's ``retries`` would: its messages have been consumed."""
        if serial == self._last_serial:
            raise self._last_error or ShardLostError("Dask ran a step twice")
        self._last_serial, self._last_error = serial, None
        try:
            yield
        except Exception as error:
            self._last_error = error
            raise

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """Run a function on one of the ``thread_count`` threads."""
        return self._pool.submit(self._context.copy().run, function, *args)

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        futures = [self.submit(function, item) for item in items]
        return [future.result() for future in futures]

    def send(self, address: str, tag: Hashable, message: Any) -> None:
        """Start sending a message to the mailbox of another worker."""
        with self._sent:
            self._unsent_count += 1
        self.worker.loop.asyncio_loop.call_soon_threadsafe(self._start_write, address, tag, message)

    def _start_write(self, *args: Any) -> None:
        self._writes.add(write := asyncio.ensure_future(self._write_message(*args)))
        write.add_done_callback(self._finish_write)

    async def _write_message(self, address: str, tag: Hashable, message: Any) -> None:
        if self.is_closed:
            return
        if address not in self._streams:
            opening = dask_compat.open_stream(
                self.worker, address, (self._name, address, self.address)
            )
            self._streams[address] = asyncio.ensure_future(opening)
        try:
            async with self._write_locks[address]:  # some transports yield between frames
                await dask_compat.write_message(await self._streams[address], (tag, message))
        except Exception as error:
            self._record_error(address, error)

    def _finish_write(self, write: asyncio.Task[None]) -> None:
        self._writes.discard(write)
        with self._sent:
            self._unsent_count -= 1
            self._sent.notify_all()

    async def read_messages(self, comm: Any, source: str) -> None:
        """Store the messages of a stream from the worker ``source``, until it ends."""
        try:
            await comm.write(True)
            while not self.is_closed:
                self.store(*await dask_compat.read_message(comm))
        except Exception as error:
            self._record_error(source, error)

    def _record_error(self, address: str, error: BaseException) -> None:
        if isinstance(error, OSError):
            error = WorkerLostError(f"the connection to worker {address} failed: {error!r}")
        with self._received:
            self._errors.setdefault(address, error)
            self._received.notify_all()
            self._sent.notify_all()

    def release_task_slot(self) -> None:
        """Leave the worker's thread pool, as a task must before it calls ``receive``.

        The sender may be queued behind a task of another fit that is itself waiting for this slot.
        """
        import distributed

        distributed.secede()

    def store(self, tag: Hashable, message: Any) -> None:
        with self._received:
            self._mailbox[tag] = message
            self._received.notify_all()

    def take(self, tag: Hashable) -> Any:
        """Remove and return a message that has arrived."""
        try:
            return self._mailbox.pop(tag)
        except KeyError:  # the channel has closed, or Dask ran the task that takes it twice
            raise ShardLostError("a step's message or output was lost") from None

    def receive(self, tag: Hashable, participants: Iterable[str]) -> Any:
        """Remove and return the message that a peer sends under ``tag``."""
        self._wait_until(self._received, lambda: tag in self._mailbox, participants)
        return self.take(tag)

    def flush(self, participants: Iterable[str]) -> None:
        """Wait until every message is on its stream. From then on its receiver sees any failure."""
        self._wait_until(self._sent, lambda: not self._unsent_count, participants)

    def _wait_until(
        self,
        condition: threading.Condition,
        predicate: Callable[[], bool],
        participants: Iterable[str],
    ) -> None:
        """A broken stream to any of a step's workers ends the wait, which may depend on it."""
        with condition:
            while True:
                for address in self._errors and self._errors.keys() & participants:
                    raise self._errors[address]
                if predicate():
                    return
                condition.wait()

    def close(self) -> None:
        _channels.pop((self._name, self.address), None)
        self._record_error(self.address, WorkerLostError("the step was abandoned"))
        self._mailbox = {}
        for stream in self._streams.values():
            if not stream.cancel() and not stream.cancelled() and not stream.exception():
                stream.result().abort()
        self._pool.shutdown(wait=False, cancel_futures=True)

    async def close_with(self, key: Key) -> None:
        """Close once ``key`` is released, which Dask also does for a client that was killed."""
        try:
            while dask_compat.has_task(self.worker, key):
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self.close()
            if all(address != self.address for _, address in list(_channels)):
                dask_compat.set_stream_handler(self.worker, None)


def get_channel(channel_id: ChannelId) -> Channel:
    try:
        return _channels[channel_id]
    except KeyError:
        raise WorkerLostError(f"worker {channel_id[1]} no longer takes part in the fit") from None


async def _accept_stream(comm: Any, name: tuple[str, str, str]) -> None:
    channel_name, address, source = name
    if channel := _channels.get((channel_name, address)):
        await channel.read_messages(comm, source)
        comm.abort()


def _open_channel(channel_id: ChannelId, thread_count: int, key: Key) -> None:
    channel, worker = Channel(channel_id, thread_count), current_worker()

    def register() -> None:
        _channels[channel_id] = channel
        if worker:
            dask_compat.set_stream_handler(worker, _accept_stream)

    async def register_on_loop() -> None:  # where another scope's channel may be closing
        register()
        worker.loop.add_callback(channel.close_with, key)

    if worker:
        asyncio.run_coroutine_threadsafe(register_on_loop(), worker.loop.asyncio_loop).result()
    else:
        register()


class Channels:
    """The client's side. Channels open when a step first needs them."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._name = executor, uuid.uuid4().hex
        self._keys: dict[str, Key] = {}

    @contextmanager
    def connect(self, addresses: Iterable[str]) -> Iterator[str]:
        """Yield the name of the channels on some workers. A failure in the block closes them all.

        That ends the waits of the other workers' tasks, and drops undelivered messages.
        """
        try:
            if missing := sorted(set(addresses) - self._keys.keys()):
                self._open(missing)
            yield self._name
        except BaseException:
            self.close()
            raise

    def _open(self, addresses: list[str]) -> None:

        tasks, pins = {}, {}
        for address in addresses:
            key = self._keys[address] = (f"dasktrain-channel-{self._name}", len(self._keys))
            call = (
                _open_channel,
                (self._name, address),
                self._executor.get_thread_count(address),
                key,
            )
            tasks[key], pins[key] = Task(key, *call), address
        self._executor.submit(TaskGraph(tasks, list(tasks), pins, strict=True))
        self._executor.unlinked(list(tasks))  # waits, and fails if a worker is lost meanwhile

    def close(self) -> None:
        self._executor.release(self._keys.values())
        for address in () if self._executor.remote else self._keys:
            if channel := _channels.get((self._name, address)):
                channel.close()
        self._name, self._keys = uuid.uuid4().hex, {}
