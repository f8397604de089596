"""What `opkiln bench` counts and prints. No test depends on how long anything takes."""

import json
import re
import runpy
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from support.tflite_files import run_litert

from opkiln.checking import racing, timing
from opkiln.codegen.ops.arithmetic import HardSwish

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "models.py"
RELU = '[ops.relu]\nop = "clamp"\nshape = ["batch", 100]\nmin = 0.0\n'


@pytest.fixture
def fixed_times(monkeypatch):
    """Every engine is called, but we take 1, 2 and 6 microseconds, and the others twice as long."""

    def take_turns(calls, repeat, progress):
        assert all(call() in (0, None) or name != "opkiln" for name, call in calls.items())
        return {
            name: timing.Times(tuple(t * (1 if name == "opkiln" else 2) for t in (2e-6, 1e-6, 6e-6))) for name in calls
        }

    monkeypatch.setattr(racing, "take_turns", take_turns)


def cells(outcome, engine):
    return re.split(r"\s{2,}", outcome.line(f"{engine} ").strip())[1:]


@pytest.mark.parametrize("repeat", [1, 4, 31])
def test_engines_take_turns_and_are_timed_as_often_as_asked(repeat):
    log = []
    times = timing.take_turns({name: lambda name=name: log.append(name) for name in "ab"}, repeat)
    assert [len(each.seconds) for each in times.values()] == [repeat, repeat]
    assert "".join(log).count("ab") == min(repeat, timing.ROUNDS)


def test_an_operator_gets_its_rates_beside_every_peer(opkiln, operator_list, fixed_times):
    outcome = opkiln("bench", operator_list(RELU), "--shape", "batch=30")
    assert outcome.status == 0 and "relu: clamp of float32 [30, 100]" in outcome.out
    assert cells(outcome, "opkiln") == ["3", "0.0", "1.00", "2.00", "1,500.0", "12.0", "1.00x"]
    for peer in ("numpy", "ONNX Runtime", "LiteRT"):
        assert cells(outcome, peer)[-3:] == ["750.0", "6.0", "2.00x"]


def test_the_number_of_runs_comes_from_the_flag_or_else_the_environment(opkiln, network, monkeypatch):
    monkeypatch.setenv("REPEAT", "5")
    assert cells(opkiln("bench", network("int8"), "--threads", 2), "LiteRT")[0] == "5"
    assert cells(opkiln("bench", network("int8"), "--repeat", 2), "opkiln")[0] == "2"


def test_a_wrong_result_is_not_timed(opkiln, network, monkeypatch):
    monkeypatch.setattr(HardSwish, "expression", lambda op, x: x)
    outcome = opkiln("bench", network("float32"))
    assert (outcome.status, outcome.out) == (1, "") and "is compiled wrongly" in outcome.err


@pytest.mark.needs("armv7-neon")
def test_times_under_qemu_are_refused(opkiln, network):
    outcome = opkiln("bench", network("int8"), "--target", "armv7-neon")
    assert outcome.status == 2 and "QEMU" in outcome.err and "--ssh" in outcome.err


def test_the_model_benchmark_writes_its_table_and_chart(network, tmp_path, fixed_times):
    case, feeds = tmp_path / "cases" / "a<b", {"x0": np.ones((1, 6, 6, 4), np.int8)}
    case.mkdir(parents=True)
    model = network("int8").rename(case / "model.tflite")
    np.savez(case / "inputs.npz", **feeds)
    np.savez(case / "expected.npz", **run_litert(model.read_bytes(), feeds))
    (case / "case.json").write_text(json.dumps({"atol": 2, "rtol": 0}))
    table, chart = tmp_path / "table.md", tmp_path / "chart.svg"
    runpy.run_path(str(BENCHMARK))["main"]([str(case.parent), "--table", str(table), "--chart", str(chart)])
    assert "| a<b | 2.0 | 4.0 |" in table.read_text() and "Geometric mean 2.00" in table.read_text()
    texts = [element.text for element in ElementTree.parse(chart).findall(".//{*}text")]
    assert "a<b" in texts and "2.00 x LiteRT (XNNPACK)" in texts and any("One thread of" in text for text in texts)
