"""Start a TVM RPC tracker, or offer this machine to one.

RPC has no authentication: whoever reaches a server can run any code on it. So both listen on 127.0.0.1 unless --bind
says otherwise, and other machines reach them through ssh tunnels.
"""

import argparse

from opkiln.cli.options import number
from opkiln.cli.progress import warning
from opkiln.targets.processes import end_at_once_on_signals
from opkiln.targets.runners.addresses import Address

_TRACKER_PORT = 9190
_SERVER_PORTS = range(9090, 9190)
_LOOPBACK = "127.0.0.1"
_port = number(int, lambda port: 0 < port < 1 << 16, "a port from 1 to 65535")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    roles = parser.add_subparsers(dest="role", metavar="ROLE", required=True)
    tracker = roles.add_parser("tracker", help="keep the list of devices, and lend them out")
    tracker.add_argument("--port", type=_port, default=_TRACKER_PORT, help="(default: %(default)s)")
    server = roles.add_parser("server", help="run jobs on this machine")
    server.add_argument("--tracker", required=True, metavar="HOST:PORT", help="the tracker to register with")
    server.add_argument("--key", required=True, help="the name that devices of this kind share")
    server.add_argument("--port", type=_port, help=f"(default: the first free one from {_SERVER_PORTS.start})")
    for role in (tracker, server):
        role.add_argument("--bind", default=_LOOPBACK, metavar="ADDRESS", help="where to listen (default: %(default)s)")


def run(options: argparse.Namespace) -> int:
    from opkiln.targets.runners import rpc_services

    def announce(address: Address) -> None:
        if address.host not in (_LOOPBACK, "::1", "localhost"):
            warning(f"RPC has no authentication; trust all who can reach {address}")
        print(f"{options.role} listening on {address}", flush=True)

    end_at_once_on_signals()  # Python would wait for ever for TVM's listening thread
    ports = _SERVER_PORTS if options.port is None else range(options.port, options.port + 1)
    if options.role == "tracker":
        rpc_services.serve_tracker(options.bind, ports, announce)
    else:
        rpc_services.serve_device(options.bind, ports, Address.parse(options.tracker), options.key, announce)
    return 0
