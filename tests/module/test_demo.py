import os
import subprocess
import sys
from pathlib import Path

import pytest

DEMO = Path(__file__).parents[2] / "examples/demo"


@pytest.mark.needs("make")
def test_the_demo_builds_verifies_times_and_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("REPEAT", "2")
    done = subprocess.run(["make", "-C", DEMO, f"OUT={tmp_path}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "the C program got every answer right" in done.stdout
