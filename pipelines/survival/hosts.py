"""Test hosts on one Linux machine: network namespaces on a bridge, which share no files.

They have no route to anywhere else. Making them takes root, iproute2 and util-linux.
"""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parents[2]
_LINK = "eth0"
_PORT = 8786


class NoHostsError(RuntimeError):
    """This machine, or this user, cannot make hosts."""


def _ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True)


class Hosts:
    """Each host sees its own folder, ``root / name``, as ``root``, and none of the others'."""

    def __init__(
        self, stack: ExitStack, root: Path, names: Sequence[str], delay_seconds: float | None
    ) -> None:
        self.root, self._stack, self._prefix = root, stack, f"dasktrain-{uuid.uuid4().hex[:8]}"
        self.addresses = {name: f"10.0.0.{i}" for i, name in enumerate(names, 1)}
        paths = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
        self.environment = os.environ | {"TMPDIR": str(root), "PYTHONPATH": paths}
        self._pids: dict[str, int] = {}
        switch = self._add_namespace("switch")
        if delay_seconds is None:
            _ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        else:
            self._start_router(switch, delay_seconds)
        for i, (name, address) in enumerate(self.addresses.items()):
            own, port = self._add_namespace(name), f"port{i}"
            if delay_seconds is None:
                _ip("-n", switch, "link", "add", port, "type", "veth", "peer", _LINK, "netns", own)
                _ip("-n", switch, "link", "set", port, "master", "bridge0", "up")
            else:  # with large packets, so that a router in Python keeps up
                _ip("-n", switch, "link", "set", port, "netns", own, "name", _LINK, "mtu", "65000")
            _ip("-n", own, "address", "add", f"{address}/24", "dev", _LINK)
            for link in ("lo", _LINK):
                _ip("-n", own, "link", "set", link, "up")
            (root / name).mkdir()
        subprocess.run(self._on(names[0], ["true"]), check=True, capture_output=True, text=True)

    def _start_router(self, namespace: str, delay_seconds: float) -> None:
        script = [sys.executable, str(Path(__file__).with_name("router.py")), str(delay_seconds)]
        command = ["ip", "netns", "exec", namespace, *script, *self.addresses.values()]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
        self._stack.callback(end, process)
        assert process.stdout is not None
        with process.stdout:
            if not process.stdout.readline():
                raise NoHostsError("delayed links need /dev/net/tun")

    def _add_namespace(self, name: str) -> str:
        _ip("netns", "add", namespace := f"{self._prefix}-{name}")
        self._stack.callback(_ip, "netns", "delete", namespace)
        return namespace

    def _on(self, name: str, command: Sequence[Any]) -> list[str]:
        # ip gives the command mounts of its own, so this one is not seen outside.
        enter = 'mount --bind "$1/$2" "$1" && cd "$1" && shift 2 && exec "$@"'
        shell = ["sh", "-c", enter, "sh", self.root, name]
        return list(map(str, ["ip", "netns", "exec", f"{self._prefix}-{name}", *shell, *command]))

    def run(self, name: str, *arguments: Any, timeout: float = 600) -> Any:
        """Run Python on a host, and return the finished process."""
        command, env = self._on(name, [sys.executable, *arguments]), self.environment
        return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=env)

    def start(self, name: str, *arguments: Any) -> subprocess.Popen[bytes]:
        """Start Python on a host, until the hosts are removed. It logs to ``root / name.log``."""
        command = self._on(name, [sys.executable, *arguments])
        with open(self.root / f"{name}.log", "ab") as log:
            process = subprocess.Popen(
                command, env=self.environment, stdout=log, stderr=log, start_new_session=True
            )
        self._stack.callback(end, process)
        self._pids.setdefault(name, process.pid)
        return process

    @property
    def scheduler(self) -> str:
        return f"tcp://{self.addresses['scheduler']}:{_PORT}"

    def start_scheduler(self) -> None:
        address = self.addresses["scheduler"]
        where = ["--host", address, "--port", _PORT, "--dashboard-address", f"{address}:0"]
        self.start("scheduler", "-m", "dask", "scheduler", *where, "--no-dashboard")

    def start_worker(self, name: str, *options: Any) -> subprocess.Popen[bytes]:
        address = self.addresses[name]
        where = ["--host", address, "--dashboard-address", f"{address}:0", "--no-dashboard"]
        size = ["--nthreads", 1, "--memory-limit", "4GB"]
        return self.start(name, "-m", "dask", "worker", self.scheduler, *where, *size, *options)

    def start_store(self) -> None:
        """Start moto's S3 server, which the processes that start later take for the real one."""
        address = self.addresses["store"]
        self.environment = {k: v for k, v in self.environment.items() if not k.startswith("AWS_")}
        self.environment |= {
            "AWS_ENDPOINT_URL": f"http://{address}:5000",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "*",
            "no_proxy": "*",
        }
        self.start("store", "-m", "moto.server", "--host", address, "--port", 5000)

    def counter_files(self) -> list[str]:
        """Return, for ``count_sent``, where each host with a process has its link's counts."""
        return [f"/proc/{pid}/net/dev" for pid in self._pids.values()]


def count_sent(counter_files: Sequence[str]) -> int:
    """Return the bytes that some hosts' links have sent, headers and all."""
    lines = (
        line.split(":") for file in counter_files for line in Path(file).read_text().split("\n")
    )
    return sum(int(line[1].split()[8]) for line in lines if line[0].strip() == _LINK)


def end(process: subprocess.Popen[bytes]) -> None:
    """Kill a process that ``start`` returned, with its children."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def make_hosts(root: Path, *names: str, delay_seconds: float | None = None) -> Iterator[Hosts]:
    """With ``delay_seconds``, each packet takes at least that long from host to host."""
    if missing := [program for program in ("ip", "mount") if not shutil.which(program)]:
        raise NoHostsError(f"test hosts need the program {missing[0]}")
    with ExitStack() as stack:
        try:
            hosts = Hosts(stack, root, names, delay_seconds)
        except subprocess.CalledProcessError as error:
            raise NoHostsError(f"no network namespace could be made: {error.stderr}") from error
        yield hosts
