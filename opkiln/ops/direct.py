"""Running a core operator on numpy arrays, through the one library that serves its type."""

import ctypes
import platform
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from opkiln.codegen.importers.core import Operator
from opkiln.codegen.importers.core.keywords import element_type
from opkiln.codegen.lock import BUILD_LOCK
from opkiln.codegen.program import WORKSPACE_ALIGNMENT, Port
from opkiln.codegen.status import Status, describe_status
from opkiln.errors import Error, InvalidArgument
from opkiln.runtime.cache import cached_library, spelled
from opkiln.runtime.state import aligned_bytes
from opkiln.schedules.sizes import MAX_ELEMENTS
from opkiln.targets.table import resolve_target

_MODULE = "ops"
_at_start_of = (ctypes.c_char * 0).from_buffer  # a fraction of the cost of `array.ctypes`
_LINE_UP_FROM = 1 << 16  # bytes of output from which stores that straddle cache lines cost more than aligning does
_libraries: dict[tuple[str, str], ctypes.CDLL] = {}


def _library(operator: Operator) -> ctypes.CDLL:
    kind = operator.op, operator.dtype
    if kind not in _libraries:
        key = spelled([resolve_target("host"), platform.libc_ver()])
        _libraries[kind] = cached_library("-".join(kind), key, lambda: _compile(operator))
    return _libraries[kind]


def _compile(operator: Operator) -> bytes:
    with BUILD_LOCK, tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
        from opkiln.codegen.compiler import compile_program, graph_program
        from opkiln.codegen.settings import Settings

        settings = Settings(_MODULE, resolve_target("host"))
        graphs = [
            replace(graph, calling=replace(graph.calling, function=f"form{i}", is_main=False))
            for i, graph in enumerate(operator.general_graphs())
        ]
        manifest = compile_program(graph_program(graphs, settings), settings, Path(folder))
        return Path(folder, manifest.library_name).read_bytes()


def _pointer(array: Any) -> Any:
    try:
        return _at_start_of(array)
    except (TypeError, ValueError):  # read-only or strided
        return ctypes.c_void_p(array.ctypes.data)


class PreparedOperator:
    """An operator's C calls, with all but the arrays worked out. Ready-made ctypes values cost half of `argtypes`."""

    def __init__(self, operator: Operator) -> None:
        self.operator, self.outputs = operator, operator.outputs
        self._makers = [_maker(port) for port in self.outputs]
        self._dtypes = [np.dtype(port.dtype) for port in self.outputs]
        self._parameters = operator.parameters()
        # A call picks its arguments from one list: the inputs, the outputs, the workspace, then these.
        self._fixed: list[Any] = [None, *map(_pointer, self._parameters)]
        inputs = range(len(operator.operands))
        outputs = range(inputs.stop, workspace := inputs.stop + len(self.outputs))
        context, parameters = workspace + 1, range(workspace + 2, workspace + 1 + len(self._fixed))
        self._calls, self._workspace = [], None
        for call in operator.general_calls():
            dims = [ctypes.c_int64(int(dim)) for dim in call.dims]
            places = range(context + len(self._fixed), context + len(self._fixed) + len(dims))
            self._fixed += dims
            library, prefix = _library(operator), f"{_MODULE}_form{call.graph}"
            order = [*inputs, *parameters, *outputs[call.outputs], *places, workspace, context]
            self._calls.append((getattr(library, f"{prefix}_run"), itemgetter(*order)))
            if size := getattr(library, f"{prefix}_workspace_bytes")(*dims, 1):
                self._workspace = ctypes.c_char * (size + WORKSPACE_ALIGNMENT)

    def run(self, inputs: Sequence[np.ndarray], outs: Sequence[Any] | None, scalars: Sequence[Any] = ()) -> list[Any]:
        """The inputs have their ports' layouts, and `scalars` point to further ones.

        An output that C cannot write in place is copied there afterwards.
        """
        if outs is None:
            results = [make() for make in self._makers]
        else:
            results = [self._makers[i]() if o is None else self._destination(i, o, inputs) for i, o in enumerate(outs)]
        workspace = None
        if self._workspace:
            memory = self._workspace()
            workspace = ctypes.byref(memory, -ctypes.addressof(memory) % WORKSPACE_ALIGNMENT)
        values = [*map(_pointer, inputs), *scalars, *map(_pointer, results), workspace, *self._fixed]
        for function, pick in self._calls:
            if status := function(*pick(values)):
                kind = InvalidArgument if status == Status.BAD_ARGUMENT else Error
                raise kind(f"{self.operator.op} returned {describe_status(status)}")
        for i, out in enumerate(outs or ()):
            if out is not None and out is not results[i]:
                out[...], results[i] = results[i], out
        return results

    def _destination(self, index: int, out: Any, inputs: Sequence[np.ndarray]) -> np.ndarray:
        port, dtype = self.outputs[index], self._dtypes[index]
        check_out(out, dtype)
        if out.shape != port.shape:
            raise InvalidArgument(f"out has the shape {out.shape}, and must have {port.shape}")
        flags = out.flags
        fits = flags.c_contiguous if port.strides is None else row_stride(out) == port.strides[-2]
        for x in inputs:
            fits = fits and not np.may_share_memory(out, x)
        return out if fits and flags.aligned and out.dtype == dtype else self._makers[index]()


def _maker(port: Port) -> Callable[[], np.ndarray]:
    shape, dtype = tuple(map(int, port.shape)), np.dtype(port.dtype)
    if port.strides is not None:
        strides = [int(stride) * dtype.itemsize for stride in port.strides]
        return lambda: np.ndarray(shape, dtype, np.zeros(shape[0] * strides[0], np.uint8), strides=strides)
    if (size := int(np.prod(shape)) * dtype.itemsize) >= _LINE_UP_FROM:
        return lambda: np.ndarray(shape, dtype, aligned_bytes(size))
    return partial(np.empty, shape, dtype)


def prepare(kind: type[Operator], dtype: np.dtype, shape: tuple[int, ...], **keywords: Any) -> PreparedOperator:
    """Recent ones are remembered, since checking keywords takes longer than a small call."""
    try:
        return _remembered(kind, dtype, shape, **keywords)
    except TypeError:  # an unhashable keyword: an array of one number, or a mistake that the operator will name
        plain = {name: number(value) for name, value in keywords.items()}
        return _remembered.__wrapped__(kind, dtype, shape, **plain)


@lru_cache(maxsize=1024, typed=True)
def _remembered(kind: type[Operator], dtype: np.dtype, shape: tuple[int, ...], **keywords: Any) -> PreparedOperator:
    return PreparedOperator(kind(dtype=element_type(dtype.name, kind.dtypes), shape=shape, **keywords))


def number(value: Any) -> Any:
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value


def check_out(out: Any, dtype: np.dtype | str) -> None:
    if not isinstance(out, np.ndarray) or (out.dtype != dtype and out.dtype.newbyteorder() != dtype):
        found = out.dtype if isinstance(out, np.ndarray) else type(out).__name__
        raise InvalidArgument(f"out must be a numpy array of {dtype}, not {found}")
    if not out.flags.writeable:
        raise InvalidArgument("out is read-only; pass a writable array")


def as_array(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"{name} is no array: {error}") from None


def dense(name: str, value: Any) -> np.ndarray:
    """An array as C reads it. It is a copy only if the given one is strided, misaligned or of the other byte order."""
    array = as_array(name, value)
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


def row_stride(array: np.ndarray) -> int | None:
    """How many elements apart the runs of the last axis lie, if they are contiguous and evenly spaced."""
    if array.flags.c_contiguous:
        return array.shape[-1] if array.ndim else 1
    channels, item = array.shape[-1], array.itemsize
    axes = [(size, stride) for size, stride in zip(array.shape[:-1], array.strides, strict=False) if size > 1]
    if not axes or (channels > 1 and array.strides[-1] != item):
        return None
    even = all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes))
    stride, misfit = divmod(axes[-1][1], item)
    fits = channels <= stride and array.size // channels * stride <= MAX_ELEMENTS
    return stride if even and fits and not misfit else None
