"""ONNX files as exporters have written them, and files that must be refused."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.onnx_models import model_of, weights

from opkiln.cli.depfile import source_files
from opkiln.codegen import mapped_files
from opkiln.codegen.importers import common, read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.errors import Error, UnsupportedModel

DENSE = "(float[2,30] x) => (float[2,40] y) { y = MatMul(x, w) }"
W, X = weights(30, 40), weights(2, 30)


def read(source, shapes=None, notice=pytest.fail):
    return read_model(source, SizeRequest(shapes or {}), notice)


def blockers_of(model):
    with pytest.raises(UnsupportedModel) as caught:
        read(model)
    return {blocker.node: blocker for blocker in caught.value.blockers}


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "my models é" / "Dense.ONNX"
    path.parent.mkdir()
    onnx.save(model_of(DENSE, w=W), path, "protobuf", save_as_external_data=True, location="weights 1.bin")
    return path


def test_external_data_is_read_from_beside_the_model(external):
    np.testing.assert_allclose(read(external).reference({"x": X})["y"], X @ W, atol=1e-5)


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_external_data_may_be_a_link_as_in_a_hubs_cache(external, link):
    (blobs := external.parent.parent / "blobs").mkdir()
    for number, path in enumerate(list(external.parent.iterdir())):
        link(path, path.rename(blobs / str(number)))
    np.testing.assert_allclose(read(external).reference({"x": X})["y"], X @ W, atol=1e-5)


def test_a_depfile_lists_external_data_wherever_it_is_used(tmp_path):
    def stored(name):
        (tmp_path / name).touch()
        return onnx.TensorProto(external_data=[{"key": "location", "value": name}], data_location="EXTERNAL")

    def constant(name):
        return helper.make_node("Constant", [], ["c"], value=stored(name))

    branch = helper.make_graph([constant("branch node")], "branch", [], [], [stored("branch weights")])
    model = model_of(DENSE, w=W)
    model.graph.node.append(helper.make_node("If", ["c"], [], then_branch=branch))
    model.graph.sparse_initializer.add(values=stored("sparse"))
    model.functions.add(node=[constant("function")], attribute_proto=[helper.make_attribute("a", stored("default"))])
    (tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    assert sorted(source_files(tmp_path / "net.onnx")) == sorted(tmp_path.iterdir())


def test_large_external_data_is_mapped_and_outlasts_the_release_of_its_pages(external, monkeypatch):
    monkeypatch.setattr(mapped_files, "LEAST_MAPPED_BYTES", 0)
    graph = read(external)
    assert mapped_files.mapped(external.with_name("weights 1.bin")) is graph.nodes[0].inputs[1].data.base.base.obj
    mapped_files.release_pages()
    np.testing.assert_allclose(graph.reference({"x": X})["y"], X @ W, atol=1e-5)


def test_missing_external_data_is_named(external):
    external.with_name("weights 1.bin").unlink()
    with pytest.raises(Error, match=r"weights 1\.bin is missing"):
        read(external)


def test_truncated_external_data_is_named(external):
    external.with_name("weights 1.bin").write_bytes(W.tobytes()[:100])
    with pytest.raises(Error, match=r"tensor 'w' from the external data file .*weights 1\.bin"):
        read(external)


def test_external_data_outside_the_models_folder_is_refused(external):
    model = onnx.load(external, "protobuf", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights.bin"
    external.with_name("weights 1.bin").rename(external.parent.parent / "weights.bin")
    external.write_bytes(model.SerializeToString())
    with pytest.raises(Error, match="cannot read tensor 'w'"):
        read(external)


def test_a_model_in_memory_cannot_have_external_data(external):
    with pytest.raises(Error, match="pass the path"):
        read(onnx.load(external, "protobuf", load_external_data=False))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"not a model\n", "no ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\x1c\0\0\0TFL3\0\0\0\0", "is a TFLite model"),
        (numpy_helper.from_array(W).SerializeToString(), "no ONNX model"),
    ],
    ids=["empty", "text", "lfs", "tflite", "tensor"],
)
def test_a_file_of_another_kind_is_named(tmp_path, content, message):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(Error, match=message):
        read(path)


def test_every_truncation_is_refused(tmp_path):
    model = model_of("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=weights(2))
    del model.opset_import[1:]
    content, path = model.SerializeToString(), tmp_path / "model.onnx"
    for length in range(1, len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(Error, match="truncated"):
            read(path)


def test_damaged_bytes_give_a_graph_or_an_error(tmp_path):
    text = """(float[1,2,5,5] x) => (y) {
        c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w)  p = MaxPool<kernel_shape=[2,2]>(c)
        r = Reshape(p, shape)  q = QuantizeLinear(r, scale)  d = DequantizeLinear(q, scale)  y = Softmax<axis=1>(d) }"""
    model = model_of(text, w=weights(2, 2, 1, 1), shape=[1, -1], scale=np.float32(0.1))
    content, path, refused = model.SerializeToString(), tmp_path / "model.onnx", 0
    for position in range(len(content)):
        for byte in (0, 3, 0x7F, 0xFF):
            path.write_bytes(content[:position] + bytes([byte]) + content[position + 1 :])
            try:
                read(path, notice=print)
            except Error:
                refused += 1
    assert refused > len(content)


def test_nodes_may_be_in_any_order():
    model = model_of("(float[3] x) => (y) { y = Add(b, a)  b = Neg(a)  a = Abs(x) }")
    assert [node.op.label for node in read(model).nodes] == ["Abs", "Neg", "Add"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, y)  y = Neg(a)", "cycle: .*'a'"),
        ("y = Add(x, nowhere)", "'nowhere' is used, but no node"),
        ("y = Abs(x)  y = Neg(x)", "more than one node writes the tensor 'y'"),
        ("y = Add(x)", "Add 'y': it is not valid in opset 17"),
        ("y = Transpose<perm=[1,0]>(x)", "Transpose 'y'"),
        ("y = Concat<axis=4>(x, x)", "axis 4 is outside"),
    ],
)
def test_a_malformed_graph_is_named(body, message):
    with pytest.raises(Error, match=message):
        read(model_of(f"(float[3] x) => (y) {{ {body} }}"))


def test_all_blockers_come_at_once_and_only_where_they_matter():
    text = """(float[1,1,4,4] x, bool c, int64[2] s) => (a, b, picked, shaped, chosen) {
        unused = Barely(x)
        region = MaxRoiPool<pooled_shape=[4,4]>(x, box)
        a = Resize<coordinate_transformation_mode="tf_crop_and_resize">(region, , scales)
        b, where = Dropout(region, half, training)
        picked = Cast<to=1>(where)
        found = MaxRoiPool<pooled_shape=[4,4]>(x, box)  fine = Neg(found)  custom = local.Mine(fine)
        shaped = ConstantOfShape(s)
        branch = If(c) <then_branch = t () => (p) { p = Abs(x) }, else_branch = e () => (q) { q = Neg(x) }>
        chosen = Add(branch, custom) }"""
    constants = {"scales": np.ones(4, np.float32), "box": np.ones((1, 5), np.float32), "half": np.float32(0.5)}
    blockers = blockers_of(model_of(text, training=True, **constants))
    assert {name: blocker.op for name, blocker in blockers.items()} == {
        "region": "MaxRoiPool",
        "a": "Resize",
        "b": "Dropout",
        "found": "MaxRoiPool",
        "custom": "local.Mine",
        "shaped": "ConstantOfShape",
    }
    assert "not supported" in blockers["found"].reason and "supported operators" in blockers["found"].remedy
    assert "depends on the data" in blockers["shaped"].reason and "--data-limit" in blockers["shaped"].remedy


@pytest.mark.parametrize(
    ("body", "shape", "message"),
    [
        ("y = ConstantOfShape(shape)", [2**28 + 1], "limit is 1 GiB"),
        ("y = Range(zero, shape, one)", 2**40, "limit is 1 GiB"),
        ("y = Expand(x, shape)", [2**16, 2**15], r"fewer than 2\^31"),
        ("y = Reshape(x, shape)", [1] * 9, "limit is 8"),
    ],
)
def test_limits_are_refused_by_name(body, shape, message):
    with pytest.raises(UnsupportedModel, match=message):
        read(model_of(f"(float[1] x) => (y) {{ {body} }}", shape=shape, zero=0, one=1))


def test_too_many_nodes_are_refused(monkeypatch):
    monkeypatch.setattr(common, "MAX_NODES", 50)
    chain = model_of(f"(float[1] t0) => (t51) {{ {' '.join(f't{i + 1} = Identity(t{i})' for i in range(51))} }}")
    with pytest.raises(Error, match="nodes, and the limit is 50"):
        read(chain)


def test_an_operator_from_before_opset_6_is_refused():
    assert "version_converter" in blockers_of(model_of("(float[1] x) => (y) { y = Relu(x) }", 5))["y"].remedy


def test_a_future_opset_is_read_with_a_notice():
    notices = []
    read(model_of(DENSE, 999, w=W), notice=notices.append)
    assert "opset 999" in notices[0]


def test_an_unsupported_type_is_named():
    assert "float8e5m2" in blockers_of(model_of("(float8e5m2[1] x) => (y) { y = Relu(x) }"))["x"].reason


def test_an_open_batch_is_one_and_other_open_dimensions_need_the_flag():
    model = model_of("(float[N,3] a, float[N,length] b) => (y) { y = Concat<axis=1>(a, b) }")
    with pytest.raises(Error, match="--shape b=1xLENGTH"):
        read(model, notice=print)
    assert read(model, {"b": (5, 2)}).outputs["y"].shape == (5, 5)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    notices = []
    assert read(model, {"b": (1, 2)}, notices.append).outputs["y"].shape == (1, 5)
    assert "'a' has an open batch" in notices[0]


def test_shape_arithmetic_leaves_no_nodes():
    text = """(float[2,3,4] x) => (y) {
        s = Shape(x)  first = Constant<value_ints=[0]>()  batch = Gather(s, first)
        rest = Constant<value=int64[1] {-1}>()  target = Concat<axis=0>(batch, rest)  y = Reshape(x, target) }"""
    (node,) = read(model_of(text)).nodes
    assert (node.op.label, node.output.name, node.output.shape) == ("Reshape", "y", (2, 12))


def test_local_functions_take_their_callers_attributes_and_optional_inputs():
    text = """(float[3] x) => (y) { a = local.Leaky<slope=0.5>(x)  y = local.Leaky(a, top) }
        <domain: "local", opset_import: ["": 17]>
        Leaky <slope: float = 0.25> (v, high) => (w) { u = LeakyRelu<alpha: float = @slope>(v)  w = Clip(u, , high) }"""
    outputs = read(model_of(text, top=np.float32(2))).reference({"x": np.float32([-8, 1, 3])})
    assert outputs["y"].tolist() == [-1, 1, 2]


def test_a_recursive_function_is_refused():
    text = """(float[3] x) => (y) { y = local.Again(x) }
        <domain: "local", opset_import: ["local": 1]> Again (v) => (w) { u = local.Again(v)  w = local.Again(u) }"""
    with pytest.raises(Error, match="'Again' calls itself"):
        read(model_of(text))


def test_sparse_constants_are_made_dense():
    model = model_of("(float[2,2] x) => (y) { y = Add(x, w) }")
    values, indices = numpy_helper.from_array(np.float32([7]), "w"), numpy_helper.from_array(np.array([[1, 0]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    assert read(model).reference({"x": np.zeros((2, 2), np.float32)})["y"].tolist() == [[0, 0], [7, 0]]
