"""A private sshd on 127.0.0.1, and an `ssh` that knows it as the host `board`."""

import shlex
import socket
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from os import geteuid
from pathlib import Path

from support.specimens import wait_until

from opkiln.targets.tools import find_tool


@dataclass
class Board:
    process: subprocess.Popen
    bin: Path  # put it first on PATH
    temporary: Path  # the device's TMPDIR


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running_sshd(folder):
    sshd = find_tool(["sshd", "/usr/sbin/sshd"], "openssh-server", "for these tests")
    ssh = find_tool(["ssh"], "openssh-client", "for these tests")
    if geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # as root, sshd insists on it
    for name in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    board_bin, temporary, log, port = folder / "bin", folder / "device tmp", folder / "log", free_port()
    board_bin.mkdir()
    temporary.mkdir()
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host_key.pub').read_text()}")
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\n"
        "PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
        f'SetEnv "TMPDIR={temporary}"\n'
        # Boards often greet whoever logs in.
        'ForceCommand echo welcome; sh -c "$SSH_ORIGINAL_COMMAND"\n'
    )
    (folder / "ssh_config").write_text(
        f"Host switched-off\n  Port {free_port()}\n"
        f"Host *\n  HostName 127.0.0.1\n  Port {port}\n  IdentityFile {folder}/user_key\n  IdentitiesOnly yes\n"
        f"  IdentityAgent none\n  UserKnownHostsFile {folder}/known_hosts\n  BatchMode yes\n"
        "  KexAlgorithms curve25519-sha256\n"
    )
    # ssh looks for ~/.ssh/config through the password file, so a test cannot point it elsewhere with $HOME.
    wrapper = shlex.join([ssh, "-F", str(folder / "ssh_config")])
    (board_bin / "ssh").write_text(f'#!/bin/sh\nexec {wrapper} "$@"\n')
    (board_bin / "ssh").chmod(0o755)
    with subprocess.Popen([sshd, "-D", "-f", folder / "sshd_config", "-E", log]) as process:
        try:
            wait_until(lambda: process.poll() is not None or (log.exists() and "listening" in log.read_text()), "sshd")
            assert process.poll() is None, log.read_text()
            yield Board(process, board_bin, temporary)
        finally:
            process.terminate()
