"""With --json, all of standard output is one object."""

import json

import numpy as np
from support.tflite_cases import Maker


def test_inspect(opkiln, network):
    (function,) = json.loads(opkiln("inspect", network("int8"), "--json").out)["functions"]
    assert {"name": "x0", "dtype": "int8", "shape": [1, 6, 6, 4], "zero_point": -7}.items() <= function["inputs"][
        0
    ].items()
    assert (function["operators"]["Conv"], function["multiply_adds"], function["in_float"]) == (2, 36 * 8 * 13, {})


def test_inspect_lists_blockers(opkiln, tmp_path):
    f = Maker("float32")
    f.add("HASHTABLE_SIZE", [f.x(4)], name="entries")
    outcome = opkiln("inspect", f.save(tmp_path / "m.tflite"), "--json")
    assert outcome.status == 2 and [each["node"] for each in json.loads(outcome.out)["blockers"]] == ["entries"]


def test_verify_of_a_wrong_result(opkiln, tmp_path):
    f = Maker("float32")
    f.add("RELU", [f.x(4)])
    np.save(x := tmp_path / "x.npy", np.float32([1, -2, 3, 4]))
    outcome = opkiln("verify", f.save(tmp_path / "m.tflite"), "--inputs", x, "--expected", x, "--json")
    facts = json.loads(outcome.out)
    assert (outcome.status, facts["result"]) == (1, "WRONG")
    assert {finding["verdict"] for finding in facts["findings"]} >= {"ok", "FAIL"}


def test_bench_with_a_profile(opkiln, network):
    facts = json.loads(opkiln("bench", network("float32"), "--repeat", 3, "--profile", "--json").out)
    assert facts["functions"][0]["engines"]["opkiln"]["runs"] == 3
    seconds = [row["seconds"] for row in facts["profile"]]
    assert seconds == sorted(seconds, reverse=True)
    (stem,) = [row for row in facts["profile"] if "stem" in row["layers"]]
    assert stem["operator"].startswith("Conv") and stem["shape"] == [1, 6, 6, 8]
