"""Compile a model or an operator list to a header, two libraries and a manifest."""

import argparse
import os
import shutil
from pathlib import Path

from opkiln.commands.options import add_source, add_target, add_tuning, check_writable, shapes_of, tuning_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    add_target(parser)
    add_tuning(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="where to write (default: build/NAME)")
    parser.add_argument("--name", help="what files and C symbols are called (default: after SOURCE)")
    parser.add_argument(
        "--dump", type=Path, metavar="DIR", help="write each pass's graph, the TIR, assembly and C here"
    )
    parser.add_argument("--depfile", type=Path, metavar="FILE", help="write a rule for Make or Ninja here")
    parser.add_argument("--export", choices=["tvm-ffi"], help="also write a library that TVM's load_module takes")
    parser.add_argument("--profile", action="store_true", help="make the library time each of its kernel calls")


def run(options: argparse.Namespace) -> int:
    from opkiln.building import build_source, source_name
    from opkiln.codegen.settings import Settings
    from opkiln.depfile import depfile_text, source_files
    from opkiln.folders import check_destination, replacing
    from opkiln.module import files_of
    from opkiln.progress import notice, terminal_progress
    from opkiln.targets.table import resolve_target

    name = source_name(options.source) if options.name is None else options.name
    folder = options.output or Path("build", name)
    check_destination(folder)
    check_writable([options.source, options.tuning], [options.depfile])
    tuning = tuning_of(options)
    with terminal_progress() as progress:
        settings = Settings(
            name,
            resolve_target(options.target, options.cpu, options.arch),
            options.cc,
            knobs_for=tuning.knobs_for if tuning else None,
            profile=options.profile,
            tvm_ffi=options.export == "tvm-ffi",
            dump_folder=options.dump,
            progress=progress,
        )
        module = build_source(options.source, shapes_of(options), settings, notice)

    files = files_of(module)
    outputs = [folder / file.name for file in files]
    with replacing([*outputs, *filter(None, [options.depfile])]) as drafts:
        for file, draft in zip(files, drafts, strict=False):
            shutil.copy(file, draft)
        if options.depfile:
            products = [folder / file for file in (f"lib{name}.a", f"lib{name}.so", f"{name}.h", f"{name}.json")]
            sources = [*source_files(options.source), *filter(None, [options.tuning])]
            drafts[-1].write_bytes(os.fsencode(depfile_text(products, sources)))
    if tuning:
        tuning.warn_of_unused()
        print(tuning.summary())
    size = (folder / f"lib{name}.a").stat().st_size
    workspace = max(function.workspace_bytes for function in module.functions)
    print(f"built {name} for {module.target} in {folder}: library {size:,} bytes, workspace {workspace:,} bytes")
    return 0
