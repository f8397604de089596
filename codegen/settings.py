"""What a build is asked for, and the hooks through which it reports."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from opkiln.codegen.ownership import check_replaceable
from opkiln.errors import InvalidArgument
from opkiln.schedules.kernel import Knobs, Tunable
from opkiln.targets.table import Target

KnobsFor = Callable[[Tunable], Knobs | None]  # is given the default knobs, and may answer with others
Dump = Callable[[str, str], None]  # is given the name of a stage, and the graph's text after it
Progress = Callable[[str, int, int], None]  # what is being done, how much of it is over, and out of how much

WEIGHTS = ("embedded", "external")
LIBRARIES = ("both", "static", "shared")

_DUMP_MARKS = {
    ".txt": r"(?ms)^output .*? = ",
    ".tir": r"(?s)\A# .*prim_func",
    ".s": r"\.globl\s+\w+_kernel\d+\s",
    ".c": r"\A/\* The driver of \w+\. It is compiled",
    ".cu": r"\A/\* The kernels and launcher of \w+\. It is compiled",
}


def ignore(*_: object) -> None:
    """A hook that does nothing."""


@dataclass(frozen=True)
class Settings:
    name: str
    target: Target
    cc: str | None = None
    knobs_for: KnobsFor | None = None
    profile: bool = False  # the driver times each kernel call
    tvm_ffi: bool = False  # also write the library that TVM's load_module takes
    dump_folder: Path | None = None
    progress: Progress = ignore
    weights: str = "embedded"
    library: str = "both"
    ram_bytes: int | None = None  # the most that a call may need

    def __post_init__(self) -> None:
        for flag, value, choices in (("weights", self.weights, WEIGHTS), ("library", self.library, LIBRARIES)):
            if value not in choices:
                raise InvalidArgument(f"--{flag} is {value!r}; give {' or '.join(choices)}")
        if self.weights == "external" and (self.tvm_ffi or not self.target.cpus):
            other = "--export tvm-ffi" if self.tvm_ffi else f"the target {self.target.name}"
            raise InvalidArgument(f"--weights external does not go with {other}; leave it out")
        if self.ram_bytes is not None and not (isinstance(self.ram_bytes, int) and self.ram_bytes > 0):
            raise InvalidArgument(f"--ram is {self.ram_bytes!r}; give a number of bytes")
        if self.ram_bytes and not self.target.usual_system.is_freestanding:
            raise InvalidArgument(f"--ram is for a microcontroller, which {self.target.name} is not; leave it out")
        if self.profile and self.target.usual_system.is_freestanding:
            raise InvalidArgument(f"--profile needs a clock, which the target {self.target.name} lacks; leave it out")
        if self.library == "static" and not self.target.cpus:
            raise InvalidArgument(f"a {self.target.name} module needs its shared library; leave --library static out")

    def check_dump(self, file_name: str) -> None:
        if self.dump_folder is not None:
            check_replaceable(self.dump_folder / file_name, _DUMP_MARKS[Path(file_name).suffix])

    def dump(self, file_name: str, text: str) -> None:
        self.check_dump(file_name)
        if self.dump_folder is not None:
            self.dump_folder.mkdir(parents=True, exist_ok=True)
            (self.dump_folder / file_name).write_text(text, encoding="utf-8", errors="backslashreplace")
