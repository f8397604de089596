import os

import pytest
from support.rpc_farm import Farm
from support.specimens import link_specimens
from support.sshd import running_sshd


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
