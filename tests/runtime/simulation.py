"""A cluster of any size, simulated by threads."""

from contextlib import contextmanager

import dask
import pytest

from dasktrain.runtime import cached, channel, dask_compat, scope
from dasktrain.runtime.executor import ThreadExecutor, Worker


class RecordingExecutor(ThreadExecutor):
    """Presents threads as the workers of a cluster, and records the size of every graph."""

    remote, hop_count = True, 1

    def __init__(self, worker_count, thread_count):
        super().__init__()
        self.workers = [Worker(f"worker-{index}", thread_count) for index in range(worker_count)]
        self.max_thread_count = worker_count * thread_count
        self.task_counts = []

    def submit(self, work):
        self.task_counts.append(len(work.tasks))
        # Tasks that exchange messages must all have a thread.
        with dask.config.set(num_workers=len(self.workers)):
            super().submit(work)

    def close(self):
        """Stay usable, as the next scope gets this executor too."""
        self._held.clear()

    def get_value(self, _, key):
        return self._held[key]()

    def unlinked(self, keys):
        return [self._held[key] for key in keys]


def deliver_message(sender, address, tag, message):
    channel.get_channel((sender._name, address)).store(tag, message)


@contextmanager
def simulate_cluster(worker_count, thread_count):
    """Yield the executor that every scope in the block gets."""
    executor = RecordingExecutor(worker_count, thread_count)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(channel, "_channels", {})
        patch.setattr(channel.Channel, "release_task_slot", lambda _: None)
        patch.setattr(channel.Channel, "send", deliver_message)
        patch.setattr(dask_compat, "get_value", executor.get_value)
        for module in (scope, cached):
            patch.setattr(module, "make_executor", lambda _: executor)
        try:
            yield executor
        finally:
            for open_channel in list(channel._channels.values()):
                open_channel.close()
