"""Small subjects for the tuner, and kernels that misbehave on purpose."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import onnx

from opkiln.checking.functions import read_functions
from opkiln.codegen.importers.request import SizeRequest
from opkiln.schedules.cpu import native
from opkiln.schedules.families import families_of
from opkiln.targets.host import host_processor
from opkiln.targets.machines import CPUS
from opkiln.targets.table import resolve_target
from opkiln.targets.toolchain import Toolchain
from opkiln.tuning.subjects import Subject, sites_of
from opkiln.tuning_file.records import CHOSEN, Record, append_records

CPU_FAMILIES = {family for cpu in CPUS for family in families_of(cpu)}


def saved(model, path):
    onnx.save(model, path)
    return path


def sites_in(path, target="host"):
    machine = Toolchain.find(resolve_target(target)).target.variants[0]
    return sites_of(Subject([function.sample() for function in read_functions(path, SizeRequest(), print)], machine))[1]


def choice(site, rank=0, **changes):
    """A record that chooses one of the site's candidates on this processor."""
    return replace(Record.of(site.kernel, host_processor().name, site.untried[rank], CHOSEN, 0.9), **changes)


def tuning_file(path, *records):
    append_records(path, records)
    return path


def lines_of(path):
    """The finished lines."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def start_tune(*arguments, **options):
    command = [sys.executable, "-m", "opkiln", "tune", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def on_bare_machine(*arguments):
    """Run a command as where only numpy is installed, and no program is."""
    hidden = ["tvm", "tvm_ffi", "onnx", "tflite", "flatbuffers", "rich", "portalocker", "ml_dtypes"]
    script = f"import sys; sys.modules.update(dict.fromkeys({hidden})); from opkiln.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | {"PATH": ""}, capture_output=True, text=True)


def keep_few_candidates(monkeypatch, families, count):
    """A search ends as soon as it has tried them all, so a test can give it all the time in the world."""
    for family in families:

        def few(self, workload, machine, every=family.candidate_knobs):
            return iter(list(dict.fromkeys(every(self, workload, machine)))[: count + 1])

        monkeypatch.setattr(family, "candidate_knobs", few)


def tamper(monkeypatch, folder, statements):
    """Follow each of the given kernels with C statements, which see its output as `y`. A function is called instead."""
    compile_kernel, toolchain = native.compile_kernel, Toolchain.find(resolve_target("host"))

    def compile_tampered(kernel, symbol, *rest):
        if (after := statements.get(kernel)) is None:
            return compile_kernel(kernel, symbol, *rest)
        if callable(after):
            after()
        inner, source = Path(folder, f"{symbol}_inner.o"), Path(folder, f"{symbol}.c")
        compiled = compile_kernel(kernel, f"{symbol}_inner")
        inner.write_bytes(compiled.object)
        # A product or a window takes its input, its weights, the epilogue's operands and its output.
        names = [f"x{i}" for i in range(2 + len(kernel.workload.epilogue.operands))]
        parameters = ", ".join([*(f"void *{name}" for name in names), "volatile float *y", "long begin", "long end"])
        call = f"{symbol}_inner({', '.join(names)}, y, begin, end);"
        source.write_text(f"void {symbol}_inner({parameters});\nvoid {symbol}({parameters}) {{ {call} {after} }}\n")
        objects = [toolchain.compile(source, source.with_suffix(".o")), inner]
        (both,) = toolchain.combine(objects, Path(folder, f"{symbol}_both.o"), [symbol])
        return replace(compiled, object=both.read_bytes())

    monkeypatch.setattr(native, "compile_kernel", compile_tampered)
