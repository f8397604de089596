"""A built module, as Python holds it."""

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from numbers import Integral
from pathlib import Path
from typing import Any

from opkiln.codegen.emit.manifest import Manifest, Signature, read_manifest
from opkiln.errors import Error, InvalidArgument
from opkiln.runtime.arguments import Outputs, bind, check_status
from opkiln.runtime.cuda import GpuLibrary
from opkiln.runtime.dlpack import any_on_gpu, run_in_place
from opkiln.runtime.executors import MOST_THREADS, Device, Executor, open_executor
from opkiln.runtime.folders import checked_path, copy_checked, find_manifest, write_module
from opkiln.runtime.state import State, buffer_of, is_for, lock_of


class Module:
    """Compiled functions, from `opkiln.build` or `opkiln.load`. Several threads may run one module at once."""

    def __init__(self, write: Callable[[Path], Manifest], cc: str | None = None, device: Device | None = None) -> None:
        # With a copy of its own, a module is not touched by a later build into the folder that it came from.
        self._folder = Path(tempfile.mkdtemp(prefix="opkiln-"))
        remove = weakref.finalize(self, _remove, self._folder, os.getpid())
        try:
            self._manifest = write(self._folder)
        except BaseException:
            remove()
            raise
        self._cc, self._device = cc, device or {}
        self._executor: Executor | None = None
        self._states: dict[str, State] = {}
        self._lock = threading.Lock()

    @property
    def name(self) -> str:
        return self._manifest.name

    @property
    def target(self) -> str:
        """The target's name; never `host`, but what that stood for."""
        return self._manifest.target

    @property
    def functions(self) -> tuple[Signature, ...]:
        """Each function's `name`, `symbol`, `inputs`, `outputs`, `dims` and `workspace_bytes`, as in the manifest."""
        return self._manifest.functions

    def run(
        self,
        inputs: Mapping[str, Any],
        out: Mapping[str, Any] | None = None,
        threads: int = 1,
        function: str | None = None,
        state: State | None = None,
    ) -> dict[str, Any]:
        """The outputs by name. Those that `out` holds are written in place.

        `function` names a table of an operator list, or a signature of a TFLite file. A function with state goes
        on from the module's own, or from the given one.

        A CUDA module uses PyTorch's or CuPy's tensors where they lie, and then returns tensors of that kind.
        """
        signature = self._manifest.function(function)
        if self.target == "cuda" and any_on_gpu(inputs, out):
            if signature.states or signature.measured:
                raise InvalidArgument(
                    "a module with state or sizes that depend on data takes numpy arrays, or C's call"
                )
            return run_in_place(library_of(self), signature, inputs, out or {})
        if not isinstance(threads, Integral) or not 1 <= threads <= MOST_THREADS:
            raise InvalidArgument(f"threads is {threads!r}, and must be a whole number from 1 to {MOST_THREADS}")
        if state is not None and not is_for(state, signature):
            raise InvalidArgument("state must come from this module's new_state, for the same function")
        state = state or (self._own_state(signature) if signature.states else None)
        with lock_of(state) if state else nullcontext():
            arguments = bind(signature, inputs, out, state=buffer_of(state) if state else None)
            check_status(signature, executor_of(self).call(signature, arguments, int(threads)), arguments.dims)
        results = arguments.results(with_state=False)
        return Outputs.of(signature.results, (results[port.name] for port in signature.results))

    def new_state(self, function: str | None = None) -> State:
        """A reset state for one more stream, to pass to `run`."""
        if not (signature := self._manifest.function(function)).states:
            raise InvalidArgument(f"{signature.symbol} keeps no state; build it with --state INPUT=OUTPUT")
        return State(signature)

    def reset(self) -> None:
        """Take the module's own state back to the start of a stream."""
        with self._lock:
            self._states.clear()

    def _own_state(self, signature: Signature) -> State:
        with self._lock:
            if signature.symbol not in self._states:
                self._states[signature.symbol] = State(signature)
            return self._states[signature.symbol]

    def __call__(self, *inputs: Any, threads: int = 1, function: str | None = None, state: State | None = None) -> Any:
        """`run` on inputs in their order. It returns the only output, or a tuple of them."""
        names = [port.name for port in self._manifest.function(function).inputs]
        if any(isinstance(value, Mapping) for value in inputs):
            raise InvalidArgument("a call takes the inputs in their order; give a dict by name to module.run()")
        if len(inputs) != len(names):
            raise InvalidArgument(f"{len(inputs)} inputs were given, and {self.name} takes {len(names)}: {names}")
        outputs = tuple(self.run(dict(zip(names, inputs, strict=True)), None, threads, function, state).values())
        return outputs[0] if len(outputs) == 1 else outputs

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write header, libraries and manifest into the folder. Its other files stay, and a failure changes nothing."""
        write_module(checked_path("folder", folder), self.name, files_of(self), {})

    def __reduce__(self) -> tuple[Callable[..., "Module"], tuple[Any, ...]]:
        """A pickle holds the module's files, but not its own state."""
        return module_from, (contents_of(self), self._cc, self._device)

    def __repr__(self) -> str:
        return f"<opkiln.Module {self.name} for {self.target}>"


def load(
    path: str | os.PathLike[str],
    *,
    ssh: str | None = None,
    tracker: str | None = None,
    key: str | None = None,
    cc: str | None = None,
) -> Module:
    """The module in a folder, or that of a manifest.

    It runs on the device `ssh`, or on one under `key` at TVM's RPC `tracker` (HOST:PORT), else here: under QEMU if it
    is for another architecture. For devices and QEMU, `cc` can name the compiler that links it into a program.
    """
    device = {name: value for name, value in (("ssh", ssh), ("tracker", tracker), ("key", key)) if value is not None}
    try:
        return Module(lambda folder: copy_checked(find_manifest(checked_path("path", path)), folder), cc, device)
    except OSError as error:
        raise Error(f"cannot load the module in {path}: {error}") from error


# The rest of opkiln reaches into a module through these functions, so that the public class stays small.


def manifest_of(module: Module) -> Manifest:
    return module._manifest


def files_of(module: Module) -> list[Path]:
    """The module's own copies of its files, which last as long as it does. The manifest comes last."""
    paths = [module._folder / name for name in (*module._manifest.files, module._manifest.file_name)]
    return [path for path in paths if path.exists()]


def contents_of(module: Module) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in files_of(module)}


def module_from(contents: Mapping[str, bytes], cc: str | None = None, device: Device | None = None) -> Module:
    """From what `contents_of` gave. Pickles name this function."""

    def write(folder: Path) -> Manifest:
        for name, content in contents.items():
            mode = 0o777 if name.endswith(".so") else 0o666  # as the linker leaves it
            (folder / name).touch(mode)
            (folder / name).write_bytes(content)
        return read_manifest(folder / list(contents)[-1])

    return Module(write, cc, device)


def executor_of(module: Module) -> Executor:
    with module._lock:
        if module._executor is None:
            module._executor = open_executor(module._manifest, module._folder, module._cc, module._device)
        return module._executor


def library_of(module: Module) -> GpuLibrary:
    if not isinstance(library := executor_of(module), GpuLibrary):
        raise Error(f"{module.name} is built for {module.target}, not for cuda")
    return library


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child's end must not take its parent's files
        shutil.rmtree(folder, ignore_errors=True)
