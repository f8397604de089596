"""`opkiln run` and `opkiln.load` with a device."""

import numpy as np
import pytest
from support.functions import add_ramp_twice, build_functions, ramp

import opkiln
from opkiln.cli import main


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("module")
    build_functions(lambda machine: [add_ramp_twice(machine)]).save(folder)
    np.savez(folder / "in.npz", x=ramp(64))
    return folder


def run(folder, outputs, *device):
    return main(["run", str(folder), "--inputs", str(folder / "in.npz"), "--outputs", str(outputs), *device])


def test_run_over_ssh(board, folder, tmp_path):
    assert run(folder, tmp_path / "out.npz", "--ssh", "board", "--threads", "2") == 0
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"], 3 * ramp(64))


def test_an_unreachable_device_is_an_error_and_writes_nothing(board, folder, tmp_path, capsys):
    assert run(folder, tmp_path / "out.npz", "--ssh", "switched-off") == 2
    assert "the ssh connection to switched-off failed" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_run_and_load_through_a_tracker(farm, folder, tmp_path):
    (server,) = farm.add_servers("single")
    assert run(folder, tmp_path / "out.npz", "--tracker", farm.address, "--key", "single") == 0
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"], 3 * ramp(64))
    module = opkiln.load(folder, tracker=farm.address, key="single")
    np.testing.assert_array_equal(module(-ramp(64)), ramp(64))
    farm.kill(server)
    with pytest.raises(opkiln.Error, match="no device under the key 'single'"):
        module(ramp(64))
