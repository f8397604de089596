"""The functions of a source, and the samples on which they are checked, timed and tuned.

Every function is a graph. Its format adds what a graph does not say: which inputs suit it, how close a result must
be, and which other engines can run it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

import numpy as np

from opkiln.building import is_operator_list
from opkiln.checking import drift, peers, tflite_forms
from opkiln.checking.against_peers import check_against_peers, check_outputs, with_our_random_numbers
from opkiln.checking.differences import Arrays, Finding
from opkiln.checking.dimensions import Dims, at_sizes, drawn_dims, extreme_dims
from opkiln.checking.peer_models import PeerModel
from opkiln.checking.peers import Peer
from opkiln.checking.precision import allowing
from opkiln.checking.samples import model_inputs, telling_inputs, without_variables
from opkiln.checking.testbed import Request
from opkiln.checking.tolerances import Comparison, Tolerance, UserTolerance, compare, conclusion, first_fault
from opkiln.codegen.emit.text import shape_text
from opkiln.codegen.graph import Graph
from opkiln.codegen.importers import read_model, usual_layout
from opkiln.codegen.importers.core import Operator, read_list
from opkiln.codegen.importers.core.custom import ListedCustom
from opkiln.codegen.importers.frames import with_frames
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.program import input_ports
from opkiln.errors import InvalidArgument
from opkiln.runtime.arguments import Sizes, match_shape

Notice = Callable[[str], None]

_DRAWS = 3  # of sizes and data; all but the first have odd sizes


@dataclass(frozen=True, eq=False)
class Sample:
    """A function at one value of each of its run-time dimensions, with inputs."""

    function: "SourceFunction"
    dims: Dims
    graph: Graph  # at those sizes
    feeds: Arrays

    @cached_property
    def reference(self) -> Arrays:
        return self.graph.reference(self.feeds)

    @property
    def request(self) -> Request:
        return Request(self.function.name, self.feeds, self.dims)

    @property
    def place(self) -> str:
        """Such as "at batch=3, ", to start a sentence with."""
        return "at " * bool(self.dims) + "".join(f"{name}={size}, " for name, size in self.dims.items())

    def fault(self, actual: Arrays, twin: Arrays | None = None) -> str | None:
        """What is wrong with a result, if anything."""
        fault = first_fault(self.function.compare(self, actual, twin, may_drift=twin is None))
        return fault and f"in {self.function.title}, {self.place}{fault}"


class SourceFunction(ABC):
    has_layers: ClassVar[bool]  # whose faults the outputs might hide, and whose reference takes a while
    precision = "f32"  # that its samples allow

    def __init__(self, graph: Graph, title: str) -> None:
        self.graph, self.title = graph, title  # the graph is as imported
        self.name = None if graph.calling.is_main else graph.calling.function

    def sample(self, files: Sequence[str] = (), seed: int = 0) -> Sample:
        """From tensor files, whose shapes give the dimensions, or else from the seed."""
        if not files:
            return self._drawn(drawn_dims(self.graph, np.random.default_rng(seed)), seed, must_tell=False)
        feeds, sizes = model_inputs(self.graph, files), Sizes()
        for port in input_ports(self.graph):
            match_shape(f"input {port.name!r}", port, feeds[port.name].shape, sizes)
        return Sample(self, sizes, self._at(sizes), feeds)

    def thorough_samples(self, seed: int) -> list[Sample]:
        """At drawn sizes, and at both ends of the dimensions' ranges."""
        rng, draws = np.random.default_rng(seed), 1 if self.has_layers and not self.graph.calling.dims else _DRAWS
        sizes = [*(drawn_dims(self.graph, rng, odd=draw > 0) for draw in range(draws)), *extreme_dims(self.graph)]
        return [self._drawn(dims, seed + number, must_tell=True) for number, dims in enumerate(sizes)]

    def _drawn(self, dims: Dims, seed: int, must_tell: bool) -> Sample:
        graph = self._at(dims)
        return Sample(self, dims, graph, self._inputs(graph, dims, seed, must_tell))

    def _at(self, dims: Dims) -> Graph:
        return self._allowing(at_sizes(self.graph, dims))

    def _allowing(self, graph: Graph) -> Graph:
        return graph if self.precision == "f32" else allowing(graph, self.precision)

    @abstractmethod
    def _inputs(self, graph: Graph, dims: Dims, seed: int, must_tell: bool) -> Arrays:
        """With `must_tell`, it tries harder for inputs that leave no output blank."""

    @abstractmethod
    def compare(self, sample: Sample, actual: Arrays, twin: Arrays | None, may_drift: bool) -> list[Comparison]:
        """With the reference. `twin`, the result of a build that is proved right, may stand in for that."""

    @abstractmethod
    def check_expected(self, sample: Sample, actual: Arrays, expected: Peer, given: UserTolerance | None) -> Finding:
        """Against outputs that the user gave."""

    @abstractmethod
    def check_peers(self, sample: Sample, actual: Arrays, given: UserTolerance | None) -> Iterator[Finding]:
        """Against the engines that can judge it."""

    @abstractmethod
    def rivals(self, sample: Sample, threads: int) -> Iterator[Callable[[], Peer]]:
        """What starts each engine that it is timed beside."""

    def heading(self, sample: Sample) -> str:
        return sample.place + self.title


class ModelFunction(SourceFunction):
    """A model, or one of its signatures."""

    has_layers = True

    def __init__(self, path: Path, graph: Graph, is_alone: bool = True, theirs: PeerModel | None = None) -> None:
        super().__init__(graph, path.name if is_alone else f"{path.name}, signature {graph.calling.function!r}")
        self._path, self._theirs = path, theirs or PeerModel(path, graph, SizeRequest())

    def _inputs(self, graph: Graph, dims: Dims, seed: int, must_tell: bool) -> Arrays:
        return telling_inputs(graph, seed) if must_tell else model_inputs(graph, (), seed)

    def compare(self, sample: Sample, actual: Arrays, twin: Arrays | None, may_drift: bool) -> list[Comparison]:
        expected = sample.reference if twin is None else twin
        return drift.against_reference(sample.graph, sample.feeds, actual, expected, may_drift=may_drift)

    def check_expected(self, sample: Sample, actual: Arrays, expected: Peer, given: UserTolerance | None) -> Finding:
        return check_outputs(self._path, sample.graph, sample.feeds, actual, [expected], given)

    def check_peers(self, sample: Sample, actual: Arrays, given: UserTolerance | None) -> Iterator[Finding]:
        graph, feeds = self._allowing(self._theirs.graph_at(sample.dims)), self._theirs.inputs(sample.feeds)
        return check_against_peers(self._theirs.path, graph, feeds, actual, given)

    def rivals(self, sample: Sample, threads: int) -> Iterator[Callable[[], Peer]]:
        model: Path | bytes = self._theirs.path
        feeds = self._theirs.inputs(sample.feeds)
        if self.graph.calling.seed:
            replayed, feeds = with_our_random_numbers(self._theirs.path, self._theirs.graph_at(sample.dims), feeds)
            model = replayed.SerializeToString()
        if self._path.suffix.lower() == ".tflite":
            yield partial(self._litert, without_variables(self.graph, feeds), threads)
        else:
            yield partial(peers.onnx_runtime, model, feeds, threads)
            if drift.is_quantized(self.graph):
                yield partial(peers.onnx_runtime, model, feeds, threads, exact=True)
        yield partial(peers.openvino, model, feeds, list(self.graph.outputs), threads)

    def _litert(self, feeds: Arrays, threads: int) -> Peer:
        try:
            return peers.litert(tflite_forms.runnable(self._theirs.path, self.graph.calling.function), feeds, threads)
        except peers.Unavailable:
            return peers.litert(tflite_forms.rewritten(self._theirs.path, self.graph.calling.function), feeds, threads)


class ListFunction(SourceFunction):
    """A table of an operator list. Its tolerance is the operator's own, which counts from the exact result."""

    has_layers = False

    def __init__(self, operator: Operator) -> None:
        super().__init__(operator.graph(), f"{operator.name} ({operator.op})")
        self._operator = operator

    def _at(self, dims: Dims) -> Graph:
        """Made anew, so that it also judges the form that the operator takes for open sizes."""
        return self._operator.pinned(dims).graph()

    def _inputs(self, graph: Graph, dims: Dims, seed: int, must_tell: bool) -> Arrays:
        return self._operator.pinned(dims).sample_inputs(np.random.default_rng(seed))

    def compare(self, sample: Sample, actual: Arrays, twin: Arrays | None, may_drift: bool) -> list[Comparison]:
        return self._compared(sample, actual, sample.reference)

    def _compared(
        self, sample: Sample, actual: Arrays, theirs: Arrays, given: UserTolerance | None = None, is_peer: bool = False
    ) -> list[Comparison]:
        """A peer has float errors of its own, and may round a quantized result to the other side."""
        own, comparisons = self._operator.tolerance(sample.feeds), []
        for name, y in sample.graph.outputs.items():
            allowed = (1.0 if y.quant else 2 * own) if is_peer else own
            tolerance = given.around(theirs[name]) if given else Tolerance(allowed)
            comparisons.append(compare(name, actual[name], theirs[name], drift.zero_of(y), [tolerance]))
        return comparisons

    def check_expected(self, sample: Sample, actual: Arrays, expected: Peer, given: UserTolerance | None) -> Finding:
        comparisons = self._compared(sample, actual, expected.tensors, given)
        return conclusion(f"{self.name} against {expected.name}", comparisons)

    def check_peers(self, sample: Sample, actual: Arrays, given: UserTolerance | None) -> Iterator[Finding]:
        onnx_engine = peers.onnx_runtime if peers.is_installed("ONNX Runtime") else peers.onnx_reference
        onnx_judge = partial(onnx_engine, _onnx_bytes(sample.graph), sample.feeds)
        judges, reasons = peers.available(onnx_judge, partial(self._litert, sample))
        for judge in judges:
            comparisons = self._compared(sample, actual, judge.tensors, given, is_peer=True)
            finding = conclusion(f"{self.name} against {judge.name}", comparisons)
            yield replace(finding, verdict="skip") if finding.verdict == "WEAK" and not given else finding
        if reasons:
            yield Finding("skip", self._operator.name, "; ".join(reasons))

    def rivals(self, sample: Sample, threads: int) -> Iterator[Callable[[], Peer]]:
        model, feeds = _onnx_bytes(sample.graph), sample.feeds
        yield lambda: Peer("numpy (the reference)", sample.reference, partial(sample.graph.reference, feeds))
        yield partial(peers.onnx_runtime, model, feeds, threads)
        yield partial(peers.openvino, model, feeds, list(self.graph.outputs), threads)
        if not peers.is_installed("ONNX Runtime"):
            yield partial(peers.onnx_reference, model, feeds)
        yield partial(self._litert, sample, threads)

    def _litert(self, sample: Sample, threads: int = 1) -> Peer:
        if (model := tflite_forms.operator_file(self._operator.pinned(sample.dims))) is None:
            raise peers.Unavailable(f"TFLite has no such {self._operator.op}")
        return peers.litert(model, sample.feeds, threads)

    def heading(self, sample: Sample) -> str:
        shapes = " + ".join(shape_text(array.shape) for array in sample.feeds.values() if array.ndim)
        return f"{self.name}: {self._operator.op} of {self._operator.dtype} {shapes}"


class CustomListFunction(ListFunction):
    """A table with one of the user's own operators, which no other engine has. It is judged as a model is."""

    def compare(self, sample: Sample, actual: Arrays, twin: Arrays | None, may_drift: bool) -> list[Comparison]:
        return drift.against_reference(sample.graph, sample.feeds, actual, sample.reference)

    def check_expected(self, sample: Sample, actual: Arrays, expected: Peer, given: UserTolerance | None) -> Finding:
        if given:
            return super().check_expected(sample, actual, expected, given)
        comparisons = drift.against_reference(sample.graph, sample.feeds, actual, expected.tensors)
        return conclusion(f"{self.name} against {expected.name}", comparisons)

    def check_peers(self, sample: Sample, actual: Arrays, given: UserTolerance | None) -> Iterator[Finding]:
        yield Finding("skip", self._operator.name, f"no other engine has {self._operator.op}")

    def rivals(self, sample: Sample, threads: int) -> Iterator[Callable[[], Peer]]:
        yield lambda: Peer("numpy (the reference)", sample.reference, partial(sample.graph.reference, sample.feeds))


def _onnx_bytes(graph: Graph) -> bytes:
    from opkiln.codegen.exporters.onnx import to_onnx  # onnx takes a while to load

    return to_onnx(graph).SerializeToString()


def read_functions(path: Path, request: SizeRequest, notice: Notice) -> list[SourceFunction]:
    """A model's main function comes first."""
    if is_operator_list(path):
        tables = read_list(path, request.fixed_shapes("an operator list"))
        return [(CustomListFunction if isinstance(each, ListedCustom) else ListFunction)(each) for each in tables]
    plain = read_model(path, replace(request, frames={}), notice)
    pairs = zip(with_frames(plain, request.frames, usual_layout(path)).functions, plain.functions, strict=True)
    return [ModelFunction(path, ours, not plain.siblings, PeerModel(path, own, request)) for ours, own in pairs]


def chosen(functions: list[SourceFunction], name: str | None, has_files: bool, notice: Notice) -> list[SourceFunction]:
    """The one of that name, else a model's main function or a list's every table."""
    by_name = {function.graph.calling.function: function for function in functions}
    first, names = functions[0], ", ".join(by_name)
    if name in by_name:
        return [by_name[name]]
    if name is not None and not names:
        raise InvalidArgument("--function is for operator lists and signatures, and the model has none; leave it out")
    if name is not None:
        raise InvalidArgument(f"the source has no function {name!r}; name one of: {names}")
    if len(functions) > 1 and first.name is None:
        notice(f"this is for {first.graph.calling.function!r} alone; --function chooses among: {names}")
        return [first]
    if len(functions) > 1 and (has_files or first.has_layers):
        reason = "tensor files are for one function" if has_files else "a model's functions are tried one at a time"
        raise InvalidArgument(f"{reason}; name it with --function: {names}")
    return functions
