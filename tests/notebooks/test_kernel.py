"""Progress and interrupts in a real Jupyter kernel, which starts its own cluster."""

from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

ROOT = Path(__file__).parents[2]
SETUP = """
import os, sys
sys.path.append({root!r})
sys.modules["ipywidgets"] = None
import dasktrain as dt
from dask.distributed import Client
from tests.helpers import assert_nothing_left, our_keys, start_cluster
client = Client(start_cluster(1))
workers = client.run(os.getpid)
X, y = dt.make_wide(2_000, 1_000, n_chunks=2)
"""


class Kernel:
    def __init__(self, manager, channels):
        self.manager, self.channels = manager, channels

    def outputs(self, code):
        """Run a cell, and yield the kind and content of each output as it arrives."""
        request = self.channels.execute(code, stop_on_error=False)
        while True:
            message = self.channels.get_iopub_msg(timeout=200)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != request or kind == "execute_input":
                continue
            if kind != "status":
                yield kind, content
            elif content["execution_state"] == "idle":
                return

    def run(self, code):
        return list(self.outputs(code))


@pytest.fixture
def kernel(tmp_path):
    manager, channels = start_new_kernel(cwd=tmp_path, startup_timeout=200)
    try:
        kernel = Kernel(manager, channels)
        assert kernel.run(SETUP.format(root=str(ROOT))) == []
        yield kernel
        kernel.run("client.shutdown()")
    finally:
        channels.stop_channels()
        manager.shutdown_kernel()


def test_a_cell_shows_progress_and_an_interrupt_frees_the_cluster(kernel):
    endless = "model = dt.SGDClassifier(max_steps=10**6, tol=None, checkpoint_dir='saved')"
    watch = "held = []; watch = lambda _: held or held.extend(our_keys(client))"
    outputs = []
    for output in kernel.outputs(f"{endless}; {watch}; model.fit(X, y, callback=watch)"):
        outputs.append(output)
        if len(outputs) == 3:
            kernel.manager.interrupt_kernel()  # which signals the worker too
    kinds, (*bars, error) = zip(*outputs, strict=True)
    assert kinds == ("display_data", *["update_display_data"] * (len(bars) - 1), "error")
    assert error["ename"] == "KeyboardInterrupt"
    assert len({bar["transient"]["display_id"] for bar in bars}) == 1
    texts = [bar["data"]["text/plain"] for bar in bars]
    assert texts[0] != texts[1]
    assert "of at most 1,000,000, loss" in texts[1]
    assert "SGDClassifier: stopped after" in texts[-1]
    # The kernel keeps the traceback, and with it every frame of the fit.
    assert kernel.run("assert held; assert_nothing_left(client)") == []
    assert kernel.run("assert client.run(os.getpid) == workers") == []

    resume = "try: model.fit(X, y, callback=lambda r: [print(r.round), 1 / 0])\nexcept Exception: 0"
    printed = [content["text"] for kind, content in kernel.run(resume) if kind == "stream"]
    assert int("".join(printed)) > 1

    short = "type('<i>', (dt.SGDClassifier,), {{}})(max_steps=3, tol=None, verbose={}).fit(X, y);"
    last = kernel.run(short.format(True))[-1][1]["data"]
    assert last["text/plain"].startswith("<i>: done after 3 rounds, loss")
    assert "&lt;i&gt;" in last["text/html"]
    assert 'value="1.000"' in last["text/html"]
    assert kernel.run(short.format(False)) == []
