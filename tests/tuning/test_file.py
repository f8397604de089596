"""The tuning file as it is torn, joined, edited and left behind by newer releases, and what a build takes from it."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support.networks import convolutions
from support.tuning import choice, saved, sites_in, tuning_file

import opkiln
from opkiln.cli import main
from opkiln.targets.table import resolve_target
from opkiln.tuning_file.choices import Tuning
from opkiln.tuning_file.records import TIMED, append_records, kernel_key, read_records


@pytest.fixture
def records(sites):
    return [choice(sites["spatial"]), choice(sites["mix"], 1), choice(sites["mix"], result="hung", ratio=None)]


def read(path):
    warnings = []
    return read_records(path, warnings.append), warnings


def taken(path, site, target="host"):
    """The knobs that a build would give the site's kernel, and the warnings."""
    warnings = []
    tuning = Tuning(path, resolve_target(target), target == "host", warnings.append)
    knobs = tuning.knobs_for(site.kernel)
    tuning.warn_of_unused()
    return knobs, warnings


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n \n").rstrip(),
        lambda text: "".join(json.dumps(json.loads(line), sort_keys=True) + "\n" for line in text.splitlines()),
        lambda text: text.replace('"result"', '"added_later":[1],"result"'),
    ],
    ids=["clean", "windows", "blank lines", "other key order", "unknown key"],
)
def test_a_resaved_file_reads_the_same(records, tmp_path, resave):
    path = tuning_file(tmp_path / "réglages 1.jsonl", *records)
    path.write_bytes(resave(path.read_text()).encode())
    assert read(path) == (records, [])


def test_a_file_torn_anywhere_keeps_its_finished_lines_and_takes_more(records, tmp_path):
    path = tmp_path / "t.jsonl"
    whole = b"".join(record.line() for record in records[:2])
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length])
        finished = records[: whole[: length + 1].count(b"\n")]
        assert read(path)[0] == finished
        if length % 7 == 0 or whole[length : length + 1] == b"\n":
            append_records(path, records[2:])
            assert read(path) == ([*finished, records[2]], [])


def test_joined_files_lose_only_what_was_torn(records, tmp_path):
    path, (first, second, third) = tmp_path / "t.jsonl", (record.line() for record in records)
    path.write_bytes(first + third[:50] + second.rstrip() + "\ufeff".encode() + third)
    assert read(path) == (records, [f"{path}: passed over line 2: torn, or no record"])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"format": 2}, "reads format 1"), ({"ratio": "fast"}, "no record"), ({"ratio": -1}, "no record"),
     ({"kernel": []}, "no record"), ({"knobs": "import os"}, "no record"), ({"result": {}}, "no record")],
)  # fmt: skip
def test_a_line_that_cannot_be_used_is_named(records, tmp_path, changes, reason):
    path = tmp_path / "t.jsonl"
    path.write_bytes(records[0].line() + json.dumps(json.loads(records[1].line()) | changes).encode())
    found, (warning,) = read(path)
    assert found == records[:1] and "line 2" in warning and reason in warning


def test_the_last_choice_wins_and_trials_choose_nothing(sites, tmp_path):
    site, path = sites["mix"], tmp_path / "t.jsonl"
    assert taken(tuning_file(path, choice(site, result=TIMED)), site) == (None, [])
    assert taken(tuning_file(path, choice(site, 0), choice(site, 1)), site) == (site.untried[1], [])
    assert taken(tuning_file(path, choice(site, knobs=vars(site.kernel.knobs))), site) == (site.kernel.knobs, [])


def test_stale_records_are_passed_over(sites, tmp_path):
    site = sites["mix"]
    good = choice(site)
    outside = dict.fromkeys(good.knobs, 1000)
    for number, changes in enumerate([{"knobs": outside}, {"knobs": {}}, {"default": "0"}, {"kernel": "0"}]):
        knobs, (warning,) = taken(tuning_file(tmp_path / f"{number}.jsonl", replace(good, **changes)), site)
        assert knobs is None and "stale" in warning


def test_host_takes_only_its_own_processor_and_a_named_target_the_last(sites, tmp_path):
    site, name = sites["mix"], resolve_target("host").name
    others = [choice(site, 0, processor="older"), choice(site, 1, processor="newer")]
    path = tuning_file(tmp_path / "t.jsonl", *others, choice(site, target="another"))
    knobs, warnings = taken(path, site)
    assert knobs is None and len(warnings) == 3
    knobs, warnings = taken(path, site, name)
    assert knobs == site.untried[1]
    assert ["'older'" in warnings[0], "'another'" in warnings[1], len(warnings)] == [True, True, 2]


@pytest.mark.needs("arm64")
def test_each_variant_of_a_target_takes_its_own_records(model, tmp_path):
    mixes = {
        name: next(s for s in sites_in(model, name) if s.layers == ("mix",)) for name in ("arm64-neon", "arm64-i8mm")
    }
    path = tuning_file(
        tmp_path / "t.jsonl", *(choice(s, i, processor=f"core{i}") for i, s in enumerate(mixes.values()))
    )
    for rank, site in enumerate(mixes.values()):
        assert taken(path, site, "arm64") == (site.untried[rank], [])


def test_keys_tell_kernels_apart_and_do_not_depend_on_the_process(model, tmp_path):
    (ops := tmp_path / "ops.toml").write_text(
        'format = 1\n[ops.h]\nop = "hardswish"\ndtype = "float32"\nshape = [64]\n'
    )
    script = f"""
from pathlib import Path
from opkiln.checking.functions import read_functions
from opkiln.codegen.importers.request import SizeRequest
from opkiln.targets.table import resolve_target
from opkiln.tuning_file import records
from opkiln.tuning import subjects
for path in ({str(model)!r}, {str(ops)!r}):
    samples = [function.sample() for function in read_functions(Path(path), SizeRequest(), print)]
    subject = subjects.Subject(samples, resolve_target("host").variants[0])
    print(*(records.kernel_key(site.kernel) for site in subjects.sites_of(subject)[1]))
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, text=True)
        for seed in "12"
    )
    assert first == second and len(set(first.split())) == len(first.split())
    assert first.split()[:-1] == [kernel_key(site.kernel) for site in sites_in(model)]


def test_records_serve_another_model_with_the_same_kernel(sites, tmp_path, capsys):
    other = convolutions(16)
    other.graph.node[2].name = "renamed"
    other.graph.initializer[2].raw_data = np.linspace(-1, 1, 24 * 32, dtype=np.float32).tobytes()
    source, path = saved(other, tmp_path / "other.onnx"), tuning_file(tmp_path / "t.jsonl", choice(sites["spatial"]))
    flags = ["-o", tmp_path / "out", "--tuning", path, "--depfile", tmp_path / "d", "--dump", tmp_path / "dump"]
    assert main(["build", str(source), *map(str, flags)]) == 0
    printed = capsys.readouterr()
    assert printed.out.startswith("tuned 1 of ") and not printed.err
    assert any(str(sites["spatial"].untried[0]) in file.read_text() for file in (tmp_path / "dump").glob("*.tir"))
    assert str(path) in (tmp_path / "d").read_text()

    with pytest.warns(UserWarning, match="'elsewhere'"):
        tuning_file(path, choice(sites["mix"], processor="elsewhere"))
        opkiln.build(source, tuning=path).save(tmp_path / "again")
    assert (tmp_path / "again/libother.a").read_bytes() == (tmp_path / "out/libother.a").read_bytes()
    assert main(["verify", str(source), "--tuning", str(path)]) == 0
    assert "1 tuned kernels" in capsys.readouterr().out


def test_a_file_of_another_kind_is_refused_and_left_alone(model, records, tmp_path, capsys):
    path = tmp_path / "t.jsonl"
    for content in (
        model.read_bytes(),
        b'{\n  "format": 1\n}\n',
        b"notes",
        records[0].line().decode().encode("utf-16"),
    ):
        path.write_bytes(content)
        for flags in (["tune", "-o", str(path)], ["build", "-o", str(tmp_path / "out"), "--tuning", str(path)]):
            assert main([*flags, str(model)]) == 2
            assert "is not a tuning file" in capsys.readouterr().err
        assert path.read_bytes() == content
    assert main(["build", str(model), "-o", str(tmp_path / "out"), "--tuning", str(tmp_path / "missing")]) == 2
    assert "No such file" in capsys.readouterr().err and not (tmp_path / "out").exists()
