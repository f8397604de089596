"""A device that is reached with the user's own `ssh`, keys and configuration."""

import shlex
import subprocess
import tempfile
from pathlib import Path

from opkiln.errors import InvalidArgument
from opkiln.targets.runners.base import DeviceLost, ProcessExit
from opkiln.targets.runners.remote import RemoteRunner
from opkiln.targets.tools import find_tool

_SSH_FAILED = 255
_IN_TEMPORARY_FOLDER = (
    'folder=$(mktemp -d "${TMPDIR:-/tmp}/opkiln.XXXXXX") && cd "$folder" || exit 1; '
    r'trap "cd /; rm -rf \"\$folder\"" EXIT; trap "exit 1" HUP INT PIPE TERM; cat > payload && '
)
# ssh's own defaults would wait for minutes on a board that has lost power.
_OPTIONS = ("ServerAliveInterval=5", "ServerAliveCountMax=3", "ConnectTimeout=20", "RemoteCommand=none")


class SshRunner(RemoteRunner):
    def __init__(self, host: str) -> None:
        if not host or host.startswith("-") or not host.isprintable() or " " in host:
            raise InvalidArgument(
                f"--ssh {host!r} is not a host; give [USER@]HOST, ssh://[USER@]HOST:PORT or a name from ~/.ssh/config, "
                "and put other options in that file"
            )
        self.host, self.place = host, f"on {host}"
        ssh = find_tool(["ssh"], "openssh-client", "for --ssh")
        self._command = [ssh, "-T", *(f"-o{option}" for option in _OPTIONS)]
        self._sockets: tempfile.TemporaryDirectory[str] | None = None
        # One login serves all jobs. Where the user already shares connections, theirs is used and left open.
        if b"\ncontrolpath " not in self._ssh("-G").stdout:
            self._sockets = tempfile.TemporaryDirectory(prefix="opkiln-", dir="/tmp")  # a socket's path must be short
            socket = Path(self._sockets.name, "ssh")
            self._command += ["-oControlMaster=auto", f"-oControlPath={socket}", "-oControlPersist=60"]

    def close(self) -> None:
        if self._sockets:
            self._ssh("-Oexit")
            self._sockets.cleanup()
            self._sockets = None

    def _shell(self, script: str, payload: bytes, patience: float) -> ProcessExit:
        # The login shell may be any, so it is only asked to start sh.
        command = [*self._command, "--", self.host, shlex.join(["sh", "-c", _IN_TEMPORARY_FOLDER + script])]
        try:
            done = subprocess.run(command, input=payload, capture_output=True, timeout=patience)
        except subprocess.TimeoutExpired:
            raise DeviceLost(f"{self.host} gave no answer over ssh in {patience:g} s; check the device") from None
        errors = done.stderr.decode(errors="replace")
        if done.returncode == _SSH_FAILED:
            raise DeviceLost(
                f"the ssh connection to {self.host} failed or was lost: {errors.strip() or 'the other end closed it'}\n"
                f"check that the device is up, and that `ssh {shlex.quote(self.host)} true` works"
            )
        return ProcessExit(done.returncode, done.stdout, errors)

    def _ssh(self, option: str) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run([*self._command, option, "--", self.host], stdin=subprocess.DEVNULL, capture_output=True)
