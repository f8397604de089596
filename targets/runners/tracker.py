"""Talking to TVM's RPC tracker, which lends out the devices that have registered under a key."""

import select
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm.rpc import base

from opkiln.targets.runners.addresses import Address
from opkiln.targets.runners.base import DeviceLost

_ANSWER_SECONDS = 10.0
_QUEUE_SECONDS = 600.0


@dataclass(frozen=True)
class Lease:
    """A server that waits for the client that presents `match_key`."""

    address: Address
    match_key: str


@dataclass(frozen=True)
class Tracker:
    """TVM's own client retries a refused connection for a minute, and waits for ever if a key has no devices."""

    address: Address

    def keys(self) -> list[str]:
        """The key of each device, free or busy."""
        with self._asking([base.TrackerCode.SUMMARY]) as connection:
            return [server["key"].removeprefix("server:") for server in base.recvjson(connection)[1]["server_info"]]

    def count_devices(self, key: str) -> int:
        """How many devices are under the key. None at all is an error."""
        keys = self.keys()
        if key not in keys:
            others = f"it has devices under {', '.join(sorted(set(keys)))}" if keys else "it has no devices at all"
            raise DeviceLost(
                f"the tracker at {self.address} has no device under the key {key!r} ({others}); "
                "start one with `opkiln rpc server --tracker HOST:PORT --key KEY`"
            )
        return keys.count(key)

    def lease(self, key: str) -> Lease:
        """Wait in the key's queue for a free device."""
        deadline = time.monotonic() + _QUEUE_SECONDS
        with self._asking([base.TrackerCode.REQUEST, key, "opkiln", 1]) as connection:
            while not select.select([connection], [], [], 1.0)[0]:
                self.count_devices(key)  # raises once the last one is gone
                if time.monotonic() > deadline:
                    raise DeviceLost(f"no device under the key {key!r} came free in {_QUEUE_SECONDS:g} s; try later")
            host, port, match_key = base.recvjson(connection)[1]
        return Lease(Address(host, port), match_key)

    @contextmanager
    def _asking(self, request: list[Any]) -> Iterator[socket.socket]:
        greeting = struct.pack("<i", base.RPC_TRACKER_MAGIC)
        try:
            with socket.create_connection(self.address, _ANSWER_SECONDS) as connection:
                connection.sendall(greeting)
                if base.recvall(connection, len(greeting)) != greeting:
                    raise OSError("something else listens there")
                base.sendjson(connection, request)
                yield connection
        except OSError as error:
            raise DeviceLost(
                f"no TVM RPC tracker answers at {self.address}: {error.strerror or error}; "
                "start one with `opkiln rpc tracker`, or check the ssh tunnel to it"
            ) from error
