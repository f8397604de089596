"""The folder that `opkiln gpu-check` carries to a GPU: modules, and an index of the trials to run on them."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from opkiln.checking.differences import Arrays
from opkiln.codegen.ownership import check_replaceable
from opkiln.errors import Error, InvalidArgument
from opkiln.schedules.sizes import ceil_div

FORMAT = 1
INDEX = "gpu-check.json"


@dataclass(frozen=True)
class Trial:
    """Paths are relative to the folder."""

    name: str
    module: str
    function: str | None
    tensors: str  # a .npz with inputs, the host's outputs and the distance that each output may have from those
    operator: str | None = None  # set where the trial is repeated along its first axis to measure bandwidth


@dataclass(frozen=True)
class Tensors:
    inputs: Arrays
    expected: Arrays
    allowed: Arrays

    def save(self, path: Path) -> None:
        arrays = {f"{role}/{name}": array for role, group in vars(self).items() for name, array in group.items()}
        check_replaceable(path, r"(?s)\APK.*?allowed/")
        np.savez_compressed(path, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Tensors":
        tensors = cls({}, {}, {})
        with np.load(path) as arrays:
            for key, array in arrays.items():
                role, _, name = key.partition("/")
                getattr(tensors, role)[name] = array
        return tensors

    def repeated(self, input_bytes: int) -> "Tensors":
        """Along the first axis."""
        times, groups = ceil_div(input_bytes, total_bytes(self.inputs)), vars(self).values()
        return Tensors(*({k: np.concatenate([x] * times) if x.ndim else x for k, x in each.items()} for each in groups))


def total_bytes(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values() if array.ndim)


def check_index_place(folder: Path) -> None:
    check_replaceable(folder / INDEX, r'"format": \d+,\s+"trials":')


def write_index(folder: Path, trials: list[Trial]) -> None:
    index = {"format": FORMAT, "trials": [asdict(trial) for trial in trials]}
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="ascii")


def read_index(folder: Path) -> list[Trial]:
    path, remedy = folder / INDEX, "`opkiln gpu-check DIR --prepare` writes one"
    if not path.is_file():
        raise InvalidArgument(f"{folder} has no {INDEX}, so it is no prepared folder; {remedy}")
    try:
        index = json.loads(path.read_text(encoding="utf-8-sig"))
        if index["format"] != FORMAT:
            raise Error(f"{path} has format {index['format']!r}, and this opkiln reads format {FORMAT}; {remedy}")
        return [Trial(**trial) for trial in index["trials"]]
    except (KeyError, TypeError, ValueError) as error:
        raise Error(f"{path} is damaged ({error!r}); {remedy}") from error
