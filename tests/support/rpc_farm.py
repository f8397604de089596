"""A real TVM RPC tracker and real servers on 127.0.0.1, started as a user would."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

from support.specimens import wait_until
from support.sshd import free_port

from opkiln.targets.runners.addresses import Address
from opkiln.targets.runners.tracker import Tracker


class Farm:
    """Use it in a `with`. Each process leads a group of its own, so that a whole device can die at once."""

    def __init__(self, folder):
        self._folder, self._processes = folder, []
        self.address = f"127.0.0.1:{free_port()}"

    def __enter__(self):
        self.tracker = self._start("tracker", "--port", self.address.rpartition(":")[2])
        assert self.tracker.stdout.readline() == f"tracker listening on {self.address}\n"
        return self

    def __exit__(self, *_):
        for process in self._processes:
            self.kill(process)
            process.stdout.close()

    def count(self, key):
        return Tracker(Address.parse(self.address)).keys().count(key)

    def add_servers(self, key, count=1):
        wanted = self.count(key) + count
        options = ("--tracker", self.address, "--key", key)
        servers = [self._start("server", *options, "--port", str(free_port())) for _ in range(count)]
        for server in servers:
            assert server.stdout.readline().startswith("server listening on 127.0.0.1:")
        wait_until(lambda: self.count(key) == wanted, "the servers to register")
        return servers

    def kill(self, process):
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _start(self, *arguments):
        command = [sys.executable, "-m", "opkiln", "rpc", *arguments]
        environment = os.environ | {"TMPDIR": str(self._folder)}  # a killed server leaves its files behind
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True, env=environment)
        self._processes.append(process)
        return process
