"""The files of a module, as compilers and linkers see them."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support.functions import LARGE, add_ramp_twice, build_functions
from support.networks import convolutions

import opkiln
from opkiln.codegen.emit.header import header_text
from opkiln.codegen.emit.manifest import Manifest, Signature
from opkiln.codegen.emit.text import Identifiers, c_file, check_module_name, comment, default_module_name
from opkiln.codegen.program import Function, Port
from opkiln.codegen.status import Status
from opkiln.runtime.module import files_of
from opkiln.targets.table import resolve_target
from opkiln.targets.toolchain import Toolchain

HERE = Path(__file__).parent
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
AWKWARD_NAMES = [
    *("a.b", "a/b", "a_b", "A_B", "a_b_2", "", "_", "0", "int", "class", "NULL", "linux", "workspace", "context"),
    *(
        "*/ #error out /*",
        "/*/",
        "ends in *",
        "back\\",
        "line\nbreak\r",
        "??/",
        "nul\0",
        "été",
        "入力",
        "\ud800",
        "x" * 9000,
    ),
]


def output_of(*command, cwd=None):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, cwd=cwd, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def symbols(*flags):
    return {line.split()[0] for line in output_of("nm", "--portability", *flags).splitlines() if " " in line}


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    folder = tmp_path_factory.mktemp("network")
    opkiln.build(convolutions(), name="network").save(folder)
    return folder


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    def program(machine):
        ports = [Port(name, "int8", (name, 2)) for name in AWKWARD_NAMES]
        named = [add_ramp_twice(machine, name=name, ports=(name, name), layer=name) for name in AWKWARD_NAMES]
        return [*named, Function("many", ports, ports, [], dims=AWKWARD_NAMES)]

    folder = tmp_path_factory.mktemp("awkward")
    build_functions(program, name="awkward").save(folder)
    return folder


@pytest.mark.parametrize(
    "compiler",
    [["cc", "-std=c99", "-xc"], pytest.param(["c++", "-std=c++11", "-xc++"], marks=pytest.mark.needs("c++"))],
    ids=["C99", "C++"],
)
def test_headers_are_clean_together_whatever_the_names(compiler, awkward, steps_folder, tmp_path):
    source = tmp_path / "user"
    includes = "".join(f'#include "{name}.h"\n' for name in ("awkward", "net", "awkward", "opkiln_pool"))
    source.write_text(includes + "int main(void) { return awkward_supported() + net_supported() - 2 + OPKILN_OK; }\n")
    sources = [source, steps_folder / "opkiln_pool.c"]
    libraries = ["-xnone", awkward / "libawkward.a", steps_folder / "libnet.a", "-lm", "-pthread"]
    output_of(*compiler, *STRICT, "-I", awkward, "-I", steps_folder, *sources, *libraries, "-o", tmp_path / "program")
    output_of(tmp_path / "program")


def test_functions_and_tensors_keep_their_own_names_in_python(awkward):
    module, x = opkiln.load(awkward), np.zeros(64, np.float32)
    assert len({function.symbol.upper() for function in module.functions}) == len(AWKWARD_NAMES) + 1
    for name in AWKWARD_NAMES:
        assert module.run({name: x}, function=name)[name][1] == 2


def test_random_text_gives_one_comment_and_a_new_identifier():
    rng, names, seen = np.random.default_rng(0), Identifiers(), set()
    for _ in range(2000):
        text = "".join(rng.choice(list("*/?\\\n_aA1 é"), rng.integers(0, 8)))
        assert re.fullmatch(r"/\* ((?!\*/|/\*|\?\?)[ -~])* \*/", comment(text)), repr(text)
        identifier = names.claim("in", text)
        assert re.fullmatch(r"in(_[A-Za-z0-9]+)*", identifier) and identifier.upper() not in seen, repr(text)
        seen.add(identifier.upper())


def test_a_files_name_becomes_a_modules():
    stems = ["mobilenet-v2 (1)", "3d", "模型", "opkiln_pool"]
    assert [*map(default_module_name, stems)] == ["mobilenet_v2_1", "model_3d", "model", "model_opkiln_pool"]
    assert [*map(default_module_name, ["m", "search", "Features"])] == ["model_m", "model_search", "Features"]


@pytest.mark.needs("c++")
def test_no_module_hides_a_header_that_the_standard_ones_include(tmp_path):
    headers = ["stdio.h", "stdlib.h", "string.h", "math.h", "pthread.h", "iostream", "thread", "locale", "atomic"]
    (tmp_path / "user.cc").write_text("".join(f"#include <{header}>\n" for header in headers))
    stems = set(re.findall(r"/include/([A-Za-z]\w*)\.h\s", output_of("c++", "-M", tmp_path / "user.cc")))
    assert "features" in stems
    for stem in stems:
        assert default_module_name(stem) == f"model_{stem}"
        with pytest.raises(opkiln.Error, match="would hide"):
            check_module_name(stem)


def test_the_header_gives_each_tensors_sizes_and_scales_and_names_each_status(tmp_path):
    inputs = (
        Port("image", "int8", (1, 5, 7), None, 1e-5, -128),
        Port("rows", "float32", ("n", "m", 3), ("m*8", 8, 1)),
        Port("fixed rows", "int16", (4, 3), (10, 1)),
    )
    outputs = (Port("half", "float64", ("m/2", "n")), Port("axis", "uint8", (2,), None, (0.5, 2.0), (3, 4)))
    function = Signature("f", "net_f_run", 0, 0, ("n", "m"), inputs, (*outputs, Port("scalar", "int64", ())))
    (tmp_path / "net.h").write_text(header_text(Manifest("net", "any", (), "any", (function,))))
    facts = {
        "INPUT0_ELEMENTS": 35,
        "INPUT0_RANK": 3,
        "INPUT0_DIM2": 7,
        "INPUT0_SCALE": "1e-5f",
        "INPUT0_ZERO_POINT": -128,
        "INPUT1_ELEMENTS(1 + 1, 4)": 7 * 8 + 3,
        "INPUT1_BYTES(0, 4)": 0,
        "INPUT1_STRIDE0(2, 4)": 32,
        "INPUT2_BYTES": 2 * (3 * 10 + 3),
        "OUTPUT0_DIM0(3, 4 + 6)": 5,
        "OUTPUT0_BYTES(1 << 20, 1 << 20)": 1 << 42,
        "OUTPUT2_BYTES": 8,
    }
    checks = [f"NET_F_{macro} == {value}" for macro, value in facts.items()]
    checks += ["sizeof(NET_F_INPUT2_TYPE) == 2", "scales[1] == 2 && zero_points[1] == 4", "net_status_name(-1)"]
    checks += [f'!strcmp(net_status_name({status.value}), "OPKILN_{status.name}")' for status in Status]
    (tmp_path / "user.c").write_text(
        '#include <assert.h>\n#include <string.h>\n#include "net.h"\n'
        "#if NET_F_INPUT0_BYTES != 35 || defined NET_F_INPUT1_SCALE || defined NET_F_OUTPUT1_SCALE\n#error\n#endif\n"
        "const float scales[] = NET_F_OUTPUT1_SCALES;\nconst int zero_points[] = NET_F_OUTPUT1_ZERO_POINTS;\n"
        f"int main(void) {{ {' '.join(f'assert({check});' for check in checks)} return 0; }}\n"
    )
    output_of("cc", "-std=c99", *STRICT, tmp_path / "user.c", "-o", tmp_path / "user")
    output_of(tmp_path / "user")


def test_a_library_exports_its_interface_and_needs_no_runtime(network):
    interface = {"network_run", "network_workspace_bytes", "network_supported"}
    assert symbols("--extern-only", "--defined-only", network / "libnetwork.a") == interface
    assert symbols("--dynamic", "--defined-only", network / "libnetwork.so") == interface
    from_libc = {"memcpy", "memmove", "memset", "getauxval", "_GLOBAL_OFFSET_TABLE_", "__stack_chk_fail"}
    assert symbols("--undefined-only", network / "libnetwork.a") <= from_libc
    assert not re.search(r"\.init_array|\.ctors|\.debug|fp16", output_of("size", "-A", network / "libnetwork.a"))


def test_equal_kernels_and_constants_are_stored_once(steps_folder):
    kernels = [name for name in symbols(steps_folder / "libnet.a") if name.startswith("net_kernel")]
    assert len(kernels) == 6  # for eight calls
    assert 4 * LARGE < (steps_folder / "libnet.a").stat().st_size < 4 * LARGE + 30_000


def test_variants_share_their_constants():
    module = build_functions(lambda machine: [add_ramp_twice(machine, LARGE)], "x86-64")
    (archive,) = [file for file in files_of(module) if file.suffix == ".a"]
    assert archive.stat().st_size < 4 * LARGE + 30_000


def test_a_c_program_stays_within_the_stated_stack_and_gets_the_same_bits_from_a_pool(network, tmp_path):
    image = np.random.default_rng(1).normal(size=(1, 3, 32, 32)).astype(np.float32)
    image.tofile(tmp_path / "image.bin")
    sources = [HERE / "network_user.c", network / "opkiln_pool.c", network / "libnetwork.a"]
    output_of("cc", "-std=c99", *STRICT, "-I", network, *sources, "-pthread", "-lm", "-o", tmp_path / "user")
    used, stated = map(int, output_of(tmp_path / "user", cwd=tmp_path).split())
    assert 0 < used <= stated
    (expected,) = ReferenceEvaluator(convolutions()).run(["maps"], {"image": image})
    alone, *pooled = np.fromfile(tmp_path / "maps.bin", np.float32).reshape(4, *expected.shape)
    np.testing.assert_allclose(alone, expected, atol=1e-4)
    assert all(maps.tobytes() == alone.tobytes() for maps in pooled)


def test_the_pool_runs_each_task_once_for_callers_that_share_it(network, tmp_path):
    sources = [HERE / "pool_user.c", network / "opkiln_pool.c"]
    output_of("cc", "-std=c99", "-O2", *STRICT, "-I", network, *sources, "-pthread", "-o", tmp_path / "user")
    assert output_of(tmp_path / "user") == "0 faults\n"


def test_chunks_cover_a_step_evenly_and_respect_its_grain(tmp_path):
    for name in ("context.h", "share.c"):
        (tmp_path / name).write_text(c_file(name))
    output_of("cc", "-std=c99", *STRICT, "-I", tmp_path, HERE / "chunks_user.c", "-o", tmp_path / "user")
    assert output_of(tmp_path / "user") == "0 faults in 10800 cases\n"


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(target, marks=pytest.mark.needs(resolve_target(target).architecture.emulator))
        for target in ("x86-sse2", "arm64-neon", "armv7-neon")
    ],
)
def test_workers_compute_in_the_callers_floating_point_modes(target, tmp_path):
    for name in ("context.h", "share.c", "opkiln_pool.h", "opkiln_pool.c"):
        (tmp_path / name).write_text(c_file(name))
    toolchain = Toolchain.find(resolve_target(target))
    sources = [HERE / "float_mode_user.c", tmp_path / "opkiln_pool.c"]
    program = toolchain.link_program(sources, tmp_path / "user", ["-I", str(tmp_path)])
    printed = output_of(toolchain.target.architecture.emulator, program)
    assert printed == "step 11 11, then 11 0\nstep 0 0, then 0 11\n"
