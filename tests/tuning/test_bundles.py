"""Candidates that are compiled here, and timed where there is neither TVM nor a compiler."""

import os

import numpy as np
import pytest
from support.networks import convolutions
from support.onnx_models import model_of, weights
from support.tuning import (
    CPU_FAMILIES,
    choice,
    keep_few_candidates,
    lines_of,
    on_bare_machine,
    saved,
    sites_in,
    tamper,
    tuning_file,
)

from opkiln.checking.functions import read_functions
from opkiln.cli import main
from opkiln.codegen.importers.request import SizeRequest
from opkiln.reports.tables import tuning_table
from opkiln.schedules.cpu.product import ProductTiles
from opkiln.tuning import bundle, stand_ins
from opkiln.tuning.decision import Decision
from opkiln.tuning.session import Session
from opkiln.tuning.subjects import code_for
from opkiln.tuning_file.records import read_records

AMPLE = ["--seconds", "3000"]


def prepare(source, path, *flags):
    assert main(["tune", str(source), "--prepare", str(path), *AMPLE, *map(str, flags)]) == 0
    return path


def results_of(path, site):
    return [(line["knobs"], line["result"]) for line in lines_of(path) if line["kernel"] == site.key]


@pytest.fixture(scope="module")
def small_bundle(tmp_path_factory):
    (source := tmp_path_factory.mktemp("list") / "ops.toml").write_text(
        'format = 1\n[ops.swish]\nop = "hardswish"\ndtype = "float32"\nshape = ["rows", 333]\n'
    )
    with pytest.MonkeyPatch.context() as patch:
        keep_few_candidates(patch, CPU_FAMILIES, 2)
        return prepare(source, source.with_name("ops.bundle"))


def test_faults_are_survived_and_a_build_takes_the_winner(model, sites, tmp_path, monkeypatch, capsys):
    def refuse():
        raise ValueError("no such schedule")

    site, path = sites["mix"], tmp_path / "t.jsonl"
    faults = [("crashed", "*(volatile int *)0 = 1;"), ("wrong", "y[5] += 0.01f;"), (None, refuse)]
    keep_few_candidates(monkeypatch, [ProductTiles], len(faults) + 1)
    keep_few_candidates(monkeypatch, CPU_FAMILIES - {ProductTiles}, 0)
    tampered = {code_for((site, site.untried[rank]))[0]: after for rank, (_, after) in enumerate(faults)}
    with monkeypatch.context() as patch:
        tamper(patch, tmp_path, {site.kernel: "for (volatile int i = 0; i < 300000; i++);", **tampered})
        prepare(model, tmp_path / "b")
    assert "no such schedule" in capsys.readouterr().err
    done = on_bare_machine("tune", tmp_path / "b", "-o", path, *AMPLE)
    assert done.returncode == 0 and "final race" in done.stdout, done.stderr
    crashing, wrong, _, right = map(vars, site.untried[:4])
    assert results_of(path, site) == [(crashing, "crashed"), (wrong, "wrong"), (right, "timed"), (right, "chosen")]
    assert main(["build", str(model), "-o", str(tmp_path / "o"), "--tuning", str(path), "--dump", str(tmp_path)]) == 0
    assert any(str(site.untried[3]) in file.read_text() for file in tmp_path.glob("*.tir"))


def test_a_choice_changes_only_its_own_kernel_also_within_bands(tmp_path, monkeypatch):
    source = saved(convolutions(96), tmp_path / "large.onnx")
    keep_few_candidates(monkeypatch, CPU_FAMILIES, 1)
    sites = sites_in(source)
    (chain,) = [site for site in sites if site.is_chain]
    inner = next(site for site in sites if site.kernel.family is ProductTiles and set(site.calls) < set(chain.calls))
    tamper(monkeypatch, tmp_path, {code_for((inner, inner.untried[0]))[0]: "__builtin_trap();"})
    with bundle.open_bundle(prepare(source, tmp_path / "b"), None) as stock:
        picks = {site.key: (site, knobs) for site in stock.sites for knobs in site.untried}
        trapping = dict([picks.pop(inner.key)])
        with stock.versions([dict(picks.values()), trapping], profile=False) as experiment:
            default, others, trapped = experiment.run(bundle.runners.Timing(1, 0, 0), 600)
    assert len(picks) > 1 and stock.fault([default.outputs]) is stock.fault([others.outputs]) is None
    assert trapped.result == "crashed" and not others.call_seconds.any()


def test_large_weights_give_way_to_stand_ins_and_records_stay_valid(tmp_path, monkeypatch):
    made = model_of("(float[8, 512] x) => (float[8, 1024] y) { y = MatMul(x, w) }", w=weights(512, 1024))
    source, path = saved(made, tmp_path / "dense.onnx"), tmp_path / "t.jsonl"
    keep_few_candidates(monkeypatch, CPU_FAMILIES, 3)
    monkeypatch.setattr(stand_ins, "MOST_REAL_BYTES", 1 << 20)
    (site,) = sites_in(source)
    tuning_file(path, choice(site, 0, result="timed", ratio=2), choice(site, 1, result="timed"))
    assert prepare(source, tmp_path / "b", "--tuning", path).stat().st_size < 1 << 20
    with bundle.open_bundle(tmp_path / "b", None) as stock:
        (own,), (limits,) = stock.sites, stock.limits
        assert (own.key, [*map(vars, own.untried)]) == (site.key, [*map(vars, site.untried[1:])])
        assert np.unique(limits.expected["y"]).size > 1000
        assert "off" in stock.fault([{"y": np.roll(limits.expected["y"], 1, 1)}])


def test_stand_ins_do_not_let_values_grow(tmp_path, monkeypatch):
    """The real rows cancel on what they are given, as trained ones do."""
    w = weights(128, 128)
    w = np.float32(50 * (w - w.mean(0)) + 1 / 128)
    text = "(float[1, 128] x) => (float[1, 128] y) { s = Sub(x, x)  o = Cos(s)  a = MatMul(o, u)  y = MatMul(a, v) }"
    (function,) = read_functions(saved(model_of(text, u=w, v=w.copy()), tmp_path / "m.onnx"), SizeRequest(), print)
    monkeypatch.setattr(stand_ins, "MOST_REAL_BYTES", 0)
    light = stand_ins.with_stand_ins(function.sample())
    assert np.abs(function.sample().reference["y"]).max() < 2 and 0.2 < light.reference["y"].std() < 2
    np.testing.assert_array_equal(light.function.graph.reference(light.feeds)["y"], light.reference["y"])


def test_open_sizes_and_a_rerun(small_bundle, tmp_path, capsys):
    for _ in range(2):
        assert main(["tune", str(small_bundle), "-o", str(tmp_path / "t.jsonl"), *AMPLE]) == 0
    assert [line["result"] for line in lines_of(tmp_path / "t.jsonl")].count("timed") == 2
    assert "2 of them in earlier runs" in capsys.readouterr().out


def test_a_choice_that_the_bundle_lacks_is_pointed_out(small_bundle, tmp_path, capsys):
    (site,) = sites_in(small_bundle.with_name("ops.toml"))
    path = tuning_file(tmp_path / "t.jsonl", choice(site, 5))
    with bundle.open_bundle(small_bundle, None) as stock:
        stock.left_out = len(site.untried) - len(stock.sites[0].untried)
        Session(stock, path, read_records(path, print), print, print)
    assert "prepare it with --tuning" in (printed := capsys.readouterr().out) and "stale" not in printed


def test_the_run_ends_when_its_time_is_up(small_bundle, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bundle.Bundle, "versions", lambda *_, **__: os.read(os.pipe()[0], 1))
    assert main(["tune", str(small_bundle), "-o", str(tmp_path / "t.jsonl"), "--seconds", "0.3"]) == 0
    assert "give more with --seconds" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("{bundle} -o t --target cuda", "takes only -o, --seconds and --ssh"),
        ("{bundle} -o t --report r.html", "takes only -o, --seconds and --ssh"),
        ("{bundle} --prepare b", "a bundle already"),
        ("{model} -o t --tuning t", "goes with --prepare"),
        ("{model} --prepare b --ssh board", "takes no device"),
        ("{model} --prepare b --target arm64", "best of arm64-"),
        ("{model} --prepare {model}", "named twice"),
        ("{model} --prepare {notes}", "is no bundle"),
    ],
)
def test_refusals_leave_no_file(model, small_bundle, tmp_path, monkeypatch, capsys, arguments, reason):
    monkeypatch.chdir(tmp_path)
    names = {"bundle": small_bundle, "model": model, "notes": small_bundle.with_name("ops.toml")}
    assert main(["tune", *(word.format(**names) for word in arguments.split())]) == 2
    assert reason in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_damage_and_other_formats_are_refused(small_bundle, tmp_path, monkeypatch, capsys):
    data, path = small_bundle.read_bytes(), tmp_path / "b"
    for damaged in (data[:-20], data[:200], data[:-500] + bytes([data[-500] ^ 1]) + data[-499:]):
        path.write_bytes(damaged)
        assert main(["tune", str(path), "-o", str(tmp_path / "t")]) == 2
        assert "cut short, damaged or no bundle" in capsys.readouterr().err
    monkeypatch.setattr(bundle, "FORMAT", 0)
    assert main(["tune", str(small_bundle), "-o", str(tmp_path / "t")]) == 2
    assert "format 1, and this opkiln reads format 0" in capsys.readouterr().err


def test_a_kernel_may_have_knobs_of_several_kinds(sites):
    site = bundle._site(
        vars(sites["mix"].blank), [0], ["attention"], [{"lanes": 4, "warps": 2}, {"lanes": 4, "keys": 8}]
    )
    decision = Decision({site: site.untried[0]}, {site: 0.5})
    assert "keys=8" in tuning_table([site], decision).rows[0]
