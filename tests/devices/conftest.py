import os
import subprocess

import pytest
from support.rpc_farm import Farm
from support.specimens import link_specimens
from support.sshd import running_sshd

from opkiln.targets.host import cache_folder
from opkiln.targets.runners import WineRunner


@pytest.fixture(scope="session")
def specimens(tmp_path_factory):
    """The host's toolchain, and a harness of the specimens."""
    return link_specimens(tmp_path_factory.mktemp("specimens"))


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    with running_sshd(tmp_path_factory.mktemp("sshd")) as running:
        yield running


@pytest.fixture
def board(sshd, monkeypatch):
    monkeypatch.setenv("PATH", str(sshd.bin), prepend=os.pathsep)
    return sshd


@pytest.fixture(scope="session")
def farm(tmp_path_factory):
    with Farm(tmp_path_factory.mktemp("farm")) as running:
        yield running


@pytest.fixture(scope="session")
def wine():
    """Wine, in a prefix in the tests' own cache folder. Its server must be gone before that is removed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("WINEPREFIX", raising=False)
        yield WineRunner()
        patch.setenv("WINEPREFIX", str(cache_folder() / "wine"))
        for flag in ("--kill", "--wait"):
            subprocess.run(["wineserver", flag])
