"""Forward IP packets between test hosts after a delay, for kernels that lack ``tc netem``."""

from __future__ import annotations

import fcntl
import os
import select
import socket
import struct
import sys
import time
from collections import deque
from contextlib import suppress

_TUNSETIFF, _IFF_TUN_NO_PI = 0x400454CA, 0x1001
_MAX_PACKET_BYTES = 2**16
_DESTINATION = slice(16, 20)  # in an IPv4 header


def open_tun_device(name: str) -> int:
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH", name.encode(), _IFF_TUN_NO_PI))
    return descriptor


def main(delay_seconds: str, *addresses: str) -> None:
    """Create device ``port{i}`` for each address, print a line, and forward until killed."""
    ports = {socket.inet_aton(a): open_tun_device(f"port{i}") for i, a in enumerate(addresses)}
    print("ready", flush=True)
    queue: deque[tuple[float, bytes]] = deque()
    while True:
        timeout = max(0, queue[0][0] - time.monotonic()) if queue else None
        for descriptor in select.select(ports.values(), [], [], timeout)[0]:
            packet = os.read(descriptor, _MAX_PACKET_BYTES)
            queue.append((time.monotonic() + float(delay_seconds), packet))
        while queue and queue[0][0] <= time.monotonic():
            packet = queue.popleft()[1]
            with suppress(KeyError, OSError):  # no such host, or its link is down
                os.write(ports[packet[_DESTINATION]], packet)


if __name__ == "__main__":
    main(*sys.argv[1:])
