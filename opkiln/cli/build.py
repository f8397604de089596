"""Compile a model or an operator list to a header, two libraries and a manifest."""

import argparse
import os
from pathlib import Path

from opkiln.cli import options as flags
from opkiln.cli.progress import notice, terminal_progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_source(parser)
    flags.add_target(parser)
    flags.add_tuning(parser)
    flags.add_ram(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="where to write (default: build/NAME)")
    parser.add_argument("--name", help="what files and C symbols are called (default: after SOURCE)")
    parser.add_argument(
        "--dump", type=Path, metavar="DIR", help="write each pass's graph, the TIR, assembly and C here"
    )
    parser.add_argument("--depfile", type=Path, metavar="FILE", help="write a rule for Make or Ninja here")
    parser.add_argument("--export", choices=["tvm-ffi"], help="also write a library that TVM's load_module takes")
    parser.add_argument("--weights", default="embedded", metavar="embedded|external", help="external: in NAME.weights")
    parser.add_argument("--library", default="both", metavar="both|static|shared", help="which libraries to write")
    parser.add_argument("--profile", action="store_true", help="make the library time each of its kernel calls")


def run(options: argparse.Namespace) -> int:
    from opkiln.building import build_source, source_name
    from opkiln.cli.depfile import DEPFILE_MARK, depfile_text, source_files
    from opkiln.codegen.emit.text import check_module_name
    from opkiln.codegen.ownership import check_replaceable
    from opkiln.codegen.settings import Settings
    from opkiln.runtime.folders import check_destination, check_module_place, module_files, write_module
    from opkiln.runtime.module import files_of, manifest_of
    from opkiln.targets.toolchain import Toolchain

    name = source_name(options.source) if options.name is None else options.name
    folder = options.output or Path("build", name)
    target = flags.target_of(options)
    check_module_name(name)
    check_destination(folder)
    names = module_files(name, Toolchain.find(target, options.cc), bool(options.export), options.weights == "external")
    flags.check_distinct([options.source, options.tuning], [*(folder / file for file in names), options.depfile])
    flags.check_writable([], [options.depfile], DEPFILE_MARK)
    check_module_place(folder, name, names)
    tuning = flags.tuning_of(options)
    with terminal_progress() as progress:
        settings = Settings(
            name,
            target,
            options.cc,
            knobs_for=tuning.knobs_for if tuning else None,
            profile=options.profile,
            tvm_ffi=options.export == "tvm-ffi",
            dump_folder=options.dump,
            progress=progress,
            weights=options.weights,
            library=options.library,
            ram_bytes=options.ram,
        )
        module = build_source(options.source, flags.request_of(options), settings, notice)

    others, libraries = {}, manifest_of(module).libraries
    if options.depfile:
        check_replaceable(options.depfile, DEPFILE_MARK)  # --dump may have written there meanwhile
        products = [folder / file for file in (*libraries, f"{name}.h", f"{name}.json")]
        sources = [*source_files(options.source), *options.plugin, *filter(None, [options.tuning])]
        others[options.depfile] = os.fsencode(depfile_text(products, sources))
    write_module(folder, name, files_of(module), others)
    if tuning:
        tuning.warn_of_unused()
        print(tuning.summary())
    size = (folder / libraries[0]).stat().st_size
    weights = f", weights {external:,} bytes" if (external := manifest_of(module).weights_bytes) else ""
    workspace = max(function.workspace_bytes for function in module.functions)
    sizes = f"library {size:,} bytes{weights}, workspace {workspace:,} bytes"
    if footprint := manifest_of(module).footprint:
        sizes = f"flash {footprint.flash_bytes:,} bytes{weights}, RAM {footprint.ram_text}"
    print(f"built {name} for {module.target} in {folder}: {sizes}")
    return 0
