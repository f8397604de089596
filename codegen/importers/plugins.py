"""The operators that users have defined in this process, and the loading of the files that define them.

Only the user's own flag or import runs a file. A model or a list merely looks a name up here.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from opkiln.codegen.importers.common import Unsupported
from opkiln.codegen.ops.custom.definition import Definition, blamed_on
from opkiln.errors import InvalidArgument

BY_NAME: dict[str, Definition] = {}
BY_ONNX_NAME: dict[str, Definition] = {}
BY_TFLITE_NAME: dict[str, Definition] = {}


def undefined(keyword: str, name: str, otherwise: Unsupported) -> Unsupported:
    remedy = f"define it with @opkiln.operator({keyword}={name!r}) and pass that file with --plugin, or "
    return Unsupported(otherwise.reason, remedy + otherwise.remedy)


def load_plugins(paths: Sequence[Path]) -> list[Path]:
    """Run each file once. The result also has the files beside them that they import, for a depfile."""
    files, known = {path.resolve(): path for path in paths}, set(sys.modules)
    owners: dict[tuple[int, str], tuple[Definition, Path]] = {}
    for number, (resolved, path) in enumerate(files.items()):
        before = _defined()
        _run(path, resolved.parent, f"opkiln_plugin_{number}")
        for key, definition in _defined().items() - before.items():
            earlier, other = owners.setdefault(key, (definition, path))
            if earlier.function.__code__ != definition.function.__code__:  # one file may import the other
                raise InvalidArgument(f"both {other} and {path} define {key[1]!r}; load only one, or rename one")
    if not BY_NAME:
        raise InvalidArgument(f"{paths[0]} defines no operator; decorate a function with @opkiln.operator")
    imported = {name: getattr(sys.modules[name], "__file__", None) for name in sorted(sys.modules.keys() - known)}
    folders = {path.parent for path in files}
    beside = (Path(file) for name, file in imported.items() if file and _root_of(name, Path(file)) in folders)
    return list(dict.fromkeys([*files.values(), *beside]))


def _root_of(name: str, file: Path) -> Path | None:
    """The folder on Python's path in which a module was found."""
    depth = name.count(".") + (file.stem == "__init__")
    return file.parents[depth] if depth < len(file.parents) and not name.startswith("opkiln") else None


def _defined() -> dict[tuple[int, str], Definition]:
    tables = enumerate((BY_NAME, BY_ONNX_NAME, BY_TFLITE_NAME))
    return {(number, name): definition for number, table in tables for name, definition in table.items()}


def _run(path: Path, folder: Path, name: str) -> None:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InvalidArgument(f"cannot read the plugin {path}: {error.strerror}; give a Python file's path") from None
    sys.modules[name] = module = ModuleType(name)
    module.__file__ = str(path)
    sys.path.append(str(folder))  # last, so that no file beside it stands in for a package that opkiln needs
    with blamed_on(str(path), 1, "the plugin"):
        exec(compile(source, str(path), "exec"), vars(module))
