import json
import subprocess

import pytest

from opkiln.targets.runners import NodeRunner

_PRELUDE = """
import assert from "node:assert/strict";
import fs from "node:fs";
import load, { OpkilnError } from "./net.mjs";
const given = JSON.parse(fs.readFileSync(0));
const answer = (value) => console.log(JSON.stringify(value, (_, x) => (typeof x === "bigint" ? Number(x) : x)));
const plain = (outputs) => Object.entries(outputs).map(([name, y]) => [name, y.shape, Array.from(y, Number)]);
const refusal = (status, message) => (error) => {
  assert.ok(error instanceof OpkilnError, error.stack);
  assert.match(error.message, message);
  assert.equal(error.status, `OPKILN_${status}`);
  return true;
};
"""


@pytest.fixture
def in_node(tmp_path):
    """Runs a script beside a module named net. Its keywords are in `given`, and it returns what it gives `answer`."""

    def run(module, script, *flags, **given):
        module.save(tmp_path / "module")
        (path := tmp_path / "module/script.mjs").write_text(_PRELUDE + script, encoding="utf-8")
        text = json.dumps(given, default=lambda array: array.ravel().tolist())
        command = [*NodeRunner().command, *flags, path]
        done = subprocess.run(command, input=text, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout or "null")

    return run
