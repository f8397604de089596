"""A pool of devices behind TVM's RPC tracker. Each job takes whichever device is free."""

import math
import shlex
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path

from tvm import rpc

from opkiln.errors import Error
from opkiln.targets.runners.addresses import Address
from opkiln.targets.runners.base import DeviceLost, ProcessExit
from opkiln.targets.runners.remote import RemoteRunner
from opkiln.targets.runners.tracker import Lease, Tracker
from opkiln.targets.toolchain import Toolchain, ffi_include_flags

_ATTEMPTS = 4  # bounded, or a job that brings devices down would go through the whole farm


class RpcRunner(RemoteRunner):
    def __init__(self, toolchain: Toolchain, tracker: Address, key: str) -> None:
        self.tracker, self.key = Tracker(tracker), key
        self.place = f"on a device under the key {key!r}"
        self.lost: list[str] = []
        self.tracker.count_devices(key)
        self._target = toolchain.target.name
        with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
            source = Path(__file__).with_name("rpc_shell.c")
            self._launcher = toolchain.link_shared([source], Path(folder, "shell.so"), ffi_include_flags()).read_bytes()

    @property
    def concurrency(self) -> int:
        return self.tracker.count_devices(self.key)

    def _shell(self, script: str, payload: bytes, patience: float) -> ProcessExit:
        for _ in range(_ATTEMPTS):
            lease = self.tracker.lease(self.key)
            # TVM's calls have no time limit, and never return if a device loses power. Such a thread is left behind.
            answer: Future[ProcessExit] = Future()
            arguments = (answer, lease, script, payload, patience)
            threading.Thread(target=self._answer, args=arguments, daemon=True).start()
            try:
                return answer.result(patience)
            except TimeoutError:
                self.lost.append(f"{lease.address} gave no answer in {patience:g} s")
            except DeviceLost as error:
                self.lost.append(str(error))
        losses = "".join(f"\n  {line}" for line in self.lost[-_ATTEMPTS:])
        raise DeviceLost(
            f"the job was lost {_ATTEMPTS} times {self.place}:{losses}\n"
            "check the devices, and that this machine reaches each one's port"
        )

    def _answer(self, answer: Future[ProcessExit], lease: Lease, script: str, payload: bytes, patience: float) -> None:
        # Errors are made anew: their tracebacks would hold the session open, and with it the device.
        try:
            answer.set_result(self._session(lease, script, payload, patience))
        except Error as error:
            answer.set_exception(Error(str(error)))
        except Exception as error:  # TVM raises many types for a broken connection
            answer.set_exception(DeviceLost(f"{lease.address} was lost: {_last_line(error)}"))

    def _session(self, lease: Lease, script: str, payload: bytes, patience: float) -> ProcessExit:
        session = rpc.connect(*lease.address, lease.match_key, session_timeout=math.ceil(patience))
        session.upload(bytearray(self._launcher), "shell.so")
        session.upload(bytearray(payload + b"\n"), "payload")  # TVM cannot move an empty file
        path_of = session.get_function("tvm.rpc.server.workpath")
        try:
            shell = session.load_module("shell.so")["shell"]
        except Exception as error:
            path_of("")  # raises in turn if the device is gone
            raise Error(
                f"the device at {lease.address} cannot load code for the target {self._target}: {_last_line(error)}\n"
                "check that --target is its architecture, and that --cc builds for its C library"
            ) from None
        folder = shlex.quote(str(path_of("")))
        status = shell(f"cd {folder} && echo > output && echo > errors && {{ {script}; }} >> output 2>> errors")
        output, errors = (bytes(session.download(name))[1:] for name in ("output", "errors"))
        return ProcessExit(int(status), output, errors.decode(errors="replace"))


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2] or type(error).__name__
