"""TVM's own RPC tracker and server, run in this process until it is ended."""

import importlib.util
import re
from collections.abc import Callable
from typing import Any, NoReturn

from opkiln.errors import Error, InvalidArgument
from opkiln.targets.runners.addresses import Address

Announce = Callable[[Address], None]


def serve_tracker(bind: str, ports: range, announce: Announce) -> None:
    """Listen on the first free one of the ports."""
    if importlib.util.find_spec("tornado") is None:
        raise Error("the tracker needs the Python package tornado; run: pip install 'opkiln[rpc]'")
    from tvm.rpc.tracker import PopenTrackerServerState

    tracker = _listen(PopenTrackerServerState, bind, ports)
    announce(Address(bind, tracker.port))
    tracker.thread.join()


def serve_device(bind: str, ports: range, tracker: Address, key: str, announce: Announce) -> NoReturn:
    """Offer this machine to the tracker under the key."""
    if not re.fullmatch(r"[\w.-]+", key, re.ASCII):
        raise InvalidArgument(f"--key {key!r} cannot be used; a key has only letters, digits, '.', '_' and '-'")
    from tvm.rpc.server import PopenRPCServerState

    from opkiln.targets.runners.tracker import Tracker

    Tracker(tracker).keys()  # TVM would retry a wrong address in silence
    while True:  # TVM's server stops whenever a client vanishes during a call, as on Ctrl-C
        server = _listen(PopenRPCServerState, bind, ports, tracker_addr=tuple(tracker), key=key)
        announce(Address(bind, server.port))
        server.thread.join()
        server.sock.close()
        ports = range(server.port, server.port + 1)


def _listen(service: Callable[..., Any], bind: str, ports: range, **options: object) -> Any:
    try:
        return service(bind, ports.start, ports.stop, silent=True, **options)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "the port is in use"
        raise Error(f"cannot listen on {Address(bind, ports.start)}: {reason}; change --bind or --port") from error
