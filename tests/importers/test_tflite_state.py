"""TFLite's loops, branches, variables and fused recurrent layers against LiteRT, over several calls."""

from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from support.compiled import compile_graph
from support.onnx_models import weights
from support.tflite_files import TfliteFile
from tflite import ActivationFunctionType as Activation

from opkiln.codegen.exporters.tflite import to_bytes
from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.importers.tflite.records import OMITTED, FileOperator
from opkiln.codegen.ops.control import Loop, nested_nodes
from opkiln.errors import Error, UnsupportedModel

TANH = {"FusedActivationFunction": Activation.TANH}


@pytest.fixture
def read(tmp_path):
    def read(*models, notice=pytest.fail, **request):
        (path := tmp_path / "model.tflite").write_bytes(to_bytes(*models))
        return read_model(path, SizeRequest(**request), notice)

    return read


@pytest.fixture
def assert_agrees(read):
    def check(models, calls, atol=1e-5, **request):
        """Integers must also have the reference's bits. Returns the graph."""
        graph, resolver = read(*models, **request), OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        peer = Interpreter(model_content=to_bytes(*models), num_threads=1, experimental_op_resolver_type=resolver)
        peer.allocate_tensors()
        module, kept = compile_graph(graph), {state.input: state.initial for state in graph.calling.states}
        for feeds in calls:
            for tensor in peer.get_input_details():
                peer.set_tensor(tensor["index"], feeds[tensor["name"]])
            peer.invoke()
            reference, compiled = graph.reference(feeds | kept), module.run(feeds)
            kept = {state.input: reference[state.output] for state in graph.calling.states}
            for tensor in peer.get_output_details():
                name, wanted = tensor["name"], peer.get_tensor(tensor["index"])
                assert np.ptp(wanted.astype(float)) > 10 * atol or wanted.size == 1, name
                np.testing.assert_allclose(reference[name], wanted, 1e-5, atol, err_msg=name)
                np.testing.assert_allclose(compiled[name], reference[name], 1e-5, 1e-5, err_msg=name)
        return graph

    return check


def frames(*shape, dtype="float32", count=3):
    scale = 127 if dtype == "int8" else 2
    return [{"x0": (weights(*shape, seed=seed) * scale).astype(dtype)} for seed in range(count)]


class Layers(TfliteFile):
    def floats(self, *shape):
        return self.constant(weights(*shape, seed=len(self.tensors)), "float32")

    def matrix(self, *shape, dtype="float32"):
        if dtype == "float32":
            return self.floats(*shape)
        most = np.iinfo(dtype).max
        return self.constant(weights(*shape, seed=len(self.tensors)) * most, dtype, (1 / most, 0))

    def state(self, *shape, dtype="float32", quant=None):
        return self.tensor("", shape, dtype, quant, is_variable=True)

    def handle(self, name):
        self.operators.append(
            FileOperator(
                "VAR_HANDLE", (), (handle := self.tensor("", (), "resource"),), "VarHandleOptions", {"SharedName": name}
            )
        )
        return handle

    def read(self, handle, *shape):
        return self.add("READ_VARIABLE", [handle], dtype="float32", shape=shape)

    def assign(self, handle, value):
        self.operators.append(FileOperator("ASSIGN_VARIABLE", (handle, value), ()))

    def initialize(self, subgraph):
        self.operators.append(FileOperator("CALL_ONCE", (), (), "CallOnceOptions", {"InitSubgraphIndex": subgraph}))

    def call(self, kind, inputs, like, **subgraphs):
        """Its outputs are declared like these tensors."""
        outputs = [self.tensor("", *(lambda t: (t.shape, t.dtype))(self.tensors[index])) for index in like]
        options = {f"{role}SubgraphIndex": place for role, place in subgraphs.items()}
        self.operators.append(FileOperator(kind, tuple(inputs), tuple(outputs), f"{kind.title()}Options", options))
        return outputs

    def lstm_inputs(self, features, cells, parts="", dtype="float32"):
        """The 17 of one direction, before its states."""

        def gates(make, count=4):
            return [OMITTED if "coupled" in parts and gate == 0 else make() for gate in range(count)]

        width = 3 if "projected" in parts else cells
        return [
            *gates(lambda: self.matrix(cells, features, dtype=dtype)),
            *gates(lambda: self.matrix(cells, width, dtype=dtype)),
            *gates(lambda: self.matrix(cells, dtype=dtype) if "peepholes" in parts else OMITTED, 3),
            *gates(lambda: self.floats(cells)),
            *([self.matrix(3, cells, dtype=dtype), self.floats(3)] if "projected" in parts else [OMITTED] * 2),
        ]


def binary(f, kind, a, b, **more):
    return f.add(kind, [a, b], f"{kind.title()}Options", **more)


@pytest.mark.parametrize(
    ("parts", "dtype"),
    [("peepholes projected normalized", "float32"), ("coupled peepholes time_major", "float32"), ("projected", "int8")],
)
def test_a_sequence_lstm_keeps_its_state(assert_agrees, parts, dtype):
    f, shape = Layers(), (5, 2, 4) if "time_major" in parts else (2, 5, 4)
    inputs = [f.input(shape), *f.lstm_inputs(4, 6, parts, dtype), f.state(2, 3 if "projected" in parts else 6)]
    inputs += [f.state(2, 6), *(f.floats(6) if "normalized" in parts else OMITTED for _ in range(4))]
    options = {"CellClip": 1.2, "ProjClip": 0.9, "TimeMajor": "time_major" in parts, **TANH}
    f.add("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, "UnidirectionalSequenceLSTMOptions", **options)
    # LiteRT also quantizes the activations of a hybrid layer.
    assert_agrees([f.model()], frames(*shape), 1e-5 if dtype == "float32" else 0.03)


def test_the_other_float_layers_keep_their_states(assert_agrees):
    f = Layers()
    x = f.input((2, 5, 4))
    flat = f.add("RESHAPE", [x, f.constant([2, 20])], shape=(2, 20))

    def rnn_inputs(features):
        return [f.floats(6, features), f.floats(6, 6), f.floats(6), f.state(2, 6)]

    f.add("LSTM", [flat, *f.lstm_inputs(20, 6), f.state(2, 6), f.state(2, 6)], "LSTMOptions", **TANH)
    f.add("RNN", [flat, *rnn_inputs(20)], "RNNOptions", FusedActivationFunction=Activation.RELU6)
    f.add("UNIDIRECTIONAL_SEQUENCE_RNN", [x, *rnn_inputs(4)], "SequenceRNNOptions", **TANH)
    both = [x, *rnn_inputs(4), *rnn_inputs(4), *[OMITTED] * 3]
    f.add("BIDIRECTIONAL_SEQUENCE_RNN", both, "BidirectionalSequenceRNNOptions", outputs=2, **TANH)
    # LiteRT reads past its states if merged outputs have the batch first.
    for batch, merged in ((2, False), (5, True)):
        both = [x, *f.lstm_inputs(4, 6), *f.lstm_inputs(4, 6, "coupled"), *(f.state(batch, 6) for _ in range(4))]
        options = {"MergeOutputs": merged, "TimeMajor": merged, "outputs": 2 - merged, **TANH}
        f.add("BIDIRECTIONAL_SEQUENCE_LSTM", [*both, *[OMITTED] * 9], "BidirectionalSequenceLSTMOptions", **options)
    svdf = [flat, f.floats(6, 20), f.floats(6, 3), f.floats(3), f.state(2, 18)]
    f.add("SVDF", svdf, "SVDFOptions", Rank=2, FusedActivationFunction=Activation.RELU)
    assert_agrees([f.model()], frames(2, 5, 4, count=4))


@pytest.mark.parametrize("parts", ["", "coupled projected"])
def test_an_int8_lstm_stays_in_integers(assert_agrees, parts):
    f, hidden = Layers(), (1 / 128, 3)
    x, output = f.input((2, 9, 4), "int8", (1 / 64, -5)), (1 / 64, -7) if parts else hidden
    inputs = f.lstm_inputs(4, 20, parts, "int8")
    for place in (place for place in (11, 12, 13, 14, 16) if inputs[place] != OMITTED):
        inputs[place] = f.constant(f.tensors[inputs[place]].data * 4000, "int32", (1 / 64 / 127, 0))
    inputs += [
        f.state(2, 3 if parts else 20, dtype="int8", quant=output),
        f.state(2, 20, dtype="int16", quant=(2**-12, 0)),
    ]
    table = "UnidirectionalSequenceLSTMOptions"
    f.add("UNIDIRECTIONAL_SEQUENCE_LSTM", [x, *inputs, *[OMITTED] * 4], table, quant=output, CellClip=2.0, **TANH)
    inner = [*(f.tensor("", (0,), "int16", (2**-12, 0)) for _ in range(4)), f.tensor("", (0,), "int8", hidden)]
    f.operators[-1] = replace(f.operators[-1], intermediates=tuple(inner))
    graph = assert_agrees([f.model()], frames(2, 9, 4, dtype="int8"), atol=3)
    assert not any(node.output.dtype.is_float for node in nested_nodes(graph))


def test_an_int8_svdf_keeps_its_state(assert_agrees):
    f = Layers()
    inputs = [f.input((2, 9), "int8", (1 / 64, 4)), f.matrix(8, 9, dtype="int8"), f.matrix(8, 3, dtype="int16")]
    inputs += [f.constant([9e6, -9e6, 0, 3e7], "int32", (1, 0)), f.state(2, 24, dtype="int16", quant=(2**-10, 0))]
    f.add("SVDF", inputs, "SVDFOptions", quant=(1 / 16, -20), Rank=2, FusedActivationFunction=Activation.RELU)
    assert_agrees([f.model()], frames(2, 9, dtype="int8", count=5), atol=1)


def initializer(**values):
    f = Layers()
    for name, value in values.items():
        f.assign(f.handle(name.encode()), f.constant(value, "float32"))
    return f.model()


def subgraph(build, *specs):
    """`build` takes the file and its inputs, and gives its outputs."""
    f = Layers()
    return f.model(build(f, *(f.input(*spec) for spec in specs)))


COUNT, ROW = ((), "int32"), ((1, 4),)


def test_variables_start_as_their_initializer_says_and_change_in_bodies(assert_agrees):
    """A branch adds to the total or leaves it, and each pass of a loop scales it. Nothing changes the factor."""

    def adding(f, handle, x):
        f.assign(handle, binary(f, "ADD", f.read(handle, 1, 4), x, shape=(1, 4)))
        return [f.add("ABS", [x], shape=(1, 4))]

    def scaling(f, count):
        total = f.handle(b"total")
        f.assign(total, binary(f, "MUL", f.read(total, 1, 4), f.read(f.handle(b"factor"), 4), shape=(1, 4)))
        return [binary(f, "ADD", count, f.constant(1))]

    def main(f, x):
        f.initialize(1)
        total = f.handle(b"total")
        level = f.add("SUM", [x, f.constant([0, 1])], "ReducerOptions")
        is_loud = binary(f, "GREATER", level, f.constant(0, "float32"), dtype="bool")
        (y,) = f.call("IF", [is_loud, total, x], [x], Then=2, Else=3)
        f.call("WHILE", [start := f.constant(0)], [start], Cond=4, Body=5)
        return [binary(f, "ADD", y, f.read(total, 1, 4))]

    models = [
        subgraph(main, ROW),
        initializer(total=[[1, 2, 3, 4]], factor=[0.5, -1, 0.9, 1.1]),
        subgraph(adding, ((), "resource"), ROW),
        subgraph(lambda f, _, x: [f.add("NEG", [x], shape=(1, 4))], ((), "resource"), ROW),
        subgraph(lambda f, count: [binary(f, "LESS", count, f.constant(3), dtype="bool")], COUNT),
        subgraph(scaling, COUNT),
    ]
    calls = frames(1, 4, count=6)
    assert len({feeds["x0"].sum() > 0 for feeds in calls}) == 2
    assert [state.input for state in assert_agrees(models, calls).calling.states] == ["total"]


def test_a_counted_while_fills_a_list_as_converted_recurrences_do(assert_agrees):
    """Each pass joins the rows before and after its own, so shapes in the body follow its counter."""
    specs = [COUNT, COUNT, ((6, 4),), ((4, 4),), ROW, ((6, 4),)]

    def step(f, i, end, xs, w, h, rows):
        def pair(first, second):
            return f.add("PACK", [first, f.constant(second)], "PackOptions", ValuesCount=2, shape=(2,))

        x = f.add("GATHER", [xs, i], "GatherOptions", shape=(4,))
        h = f.add("TANH", [binary(f, "ADD", f.add("FULLY_CONNECTED", [h, w, OMITTED], "FullyConnectedOptions"), x)])
        following = binary(f, "ADD", i, f.constant(1))
        before = f.add("SLICE", [rows, f.constant([0, 0]), pair(i, -1)])
        after = f.add("SLICE", [rows, pair(following, 0), f.constant([-1, -1])])
        return [following, end, xs, w, h, f.add("CONCATENATION", [before, h, after], "ConcatenationOptions")]

    def main(f, xs):
        inputs = [f.constant(0), f.constant(6), xs, f.floats(4, 4), f.floats(1, 4), f.floats(6, 4)]
        return f.call("WHILE", inputs, inputs, Cond=1, Body=2)[4:]

    test = subgraph(lambda f, i, end, *_: [binary(f, "LESS", i, end, dtype="bool")], *specs)
    graph = assert_agrees([subgraph(main, ((6, 4),)), test, subgraph(step, *specs)], frames(6, 4, count=1))
    (loop,) = (node.op for node in graph.nodes if isinstance(node.op, Loop))
    assert (loop.count, loop.is_conditional) == (6, False)


def test_a_while_runs_until_its_data_ends_it(assert_agrees):
    def is_small(f, count, x):
        top = f.add("REDUCE_MAX", [x, f.constant([0, 1])], "ReducerOptions")
        return [binary(f, "LESS", top, f.constant(50, "float32"), dtype="bool")]

    def step(f, count, x):
        return [binary(f, "ADD", count, f.constant(2)), binary(f, "ADD", x, x)]

    def main(f, x):
        return f.call("WHILE", inputs := [f.constant(5), x], inputs, Cond=1, Body=2)

    models = [subgraph(main, ROW), subgraph(is_small, COUNT, ROW), subgraph(step, COUNT, ROW)]
    assert_agrees(models, [{"x0": np.float32([[top, 0, -1, 0]])} for top in (0.01, 30, 70)])


def test_bad_bodies_are_refused_by_name(read):
    def main(f, x):
        return f.call("WHILE", [x], [x], Cond=1, Body=2)

    test = subgraph(lambda f, x: [f.add("CAST", [x], dtype="bool")], ((1,),))
    with pytest.raises(UnsupportedModel, match="HASHTABLE_SIZE 't1/inner': "):
        read(
            subgraph(main, ((1,),)), test, subgraph(lambda f, x: [f.add("HASHTABLE_SIZE", [x], name="inner")], ((1,),))
        )
    with pytest.raises(Error, match="subgraph 2 is missing, or calls itself"):
        read(subgraph(main, ((1,),)), test, subgraph(main, ((1,),)))


def test_a_signature_that_changes_anothers_variable_gets_no_function(read):
    def using(f, x):
        f.initialize(2)
        return [binary(f, "MUL", x, f.read(f.handle(b"w"), 1, 4))]

    def training(f, x):
        f.assign(f.handle(b"w"), y := using(f, x)[0])
        return [y]

    notices = []
    signatures = [
        replace(subgraph(build, ROW), key=key) for key, build in (("train", training), ("serving_default", using))
    ]
    graph = read(*signatures, initializer(w=[[1, 2, 3, 4]]), notice=notices.append)
    assert not (graph.siblings or graph.calling.states)
    assert "'train' gets no function" in notices[0] and "'serving_default' uses it too" in notices[0]
