"""Volumes, samples at run-time places and Fourier transforms in random geometry, beside ONNX Runtime and numpy."""

import numpy as np
import pytest
from support.compiled import run_compiled
from support.conformance import side_by_side
from support.onnx_models import in_onnx_runtime, model_of, random_feeds, weights

from opkiln.codegen.graph import Graph, Tensor
from opkiln.codegen.importers.onnx import read_onnx
from opkiln.codegen.importers.request import SizeRequest
from opkiln.codegen.lowering.primitives import primitive_graph
from opkiln.codegen.ops.fourier import Fourier
from opkiln.errors import InvalidArgument
from opkiln.targets.table import resolve_target

REGIONS = np.float32(
    [[1, 2, 15, 9], [-9, -7, 40, 30], [5, 5, 5, 5], [12, 8, 3, 2], [3.3, 0, 4.1, 13], [30, 30, 50, 60]]
)


def assert_agree(cases, compiled=2):
    """Of (model, feeds) pairs. The first few are also compiled."""
    parts = {str(i): (read_onnx(model, SizeRequest(), pytest.fail), feeds) for i, (model, feeds) in enumerate(cases)}
    built = run_compiled(*side_by_side(dict(list(parts.items())[:compiled])))
    for (label, (graph, feeds)), (model, _) in zip(parts.items(), cases, strict=True):
        reference = graph.reference(feeds)
        for name, wanted in in_onnx_runtime(model, feeds).items():
            for found in (reference[name], built.get(f"{label}/{name}", reference[name])):
                np.testing.assert_allclose(found, wanted, 1e-4, 2e-5, strict=True, err_msg=str(model.graph.node))


def fed(text, opset=22, **constants):
    return (model := model_of(text, opset, **constants)), random_feeds(model)


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"])
def test_windows_over_volumes(operator):
    rng, cases = np.random.default_rng(0), []
    for _ in range(12):
        size, groups = rng.integers(1, 4, 3).tolist(), int(rng.choice([1, 2, 4]))
        strides, dilations, pads = (rng.integers(*span).tolist() for span in ((1, 4, 3), (1, 3, 3), (0, size * 2)))
        w = weights(4, 3, *size) if operator == "ConvTranspose" else weights(8, 4 // groups, *size)
        own = f"group={groups}>(x, w, b)" if "Conv" in operator else f"ceil_mode={rng.integers(2)}>(x)"
        own = f"count_include_pad={rng.integers(2)}, {own}" if operator == "AveragePool" else own
        geometry = f"kernel_shape={size}, strides={strides}, dilations={dilations}, pads={pads}"
        outputs = "y, places" if operator == "MaxPool" else "y"
        text = f"(float[2,4,6,7,5] x) => ({outputs}) {{ {outputs} = {operator}<{geometry}, {own} }}"
        cases.append(fed(text, w=w, b=weights(3 * groups if operator == "ConvTranspose" else 8)))
    assert_agree(cases)


def test_a_quantized_volume_is_padded_with_its_zero_point():
    text = """(uint8[1,4,4,5,3] x) => (y) { y = ConvInteger<auto_pad="SAME_LOWER", group=2>(x, w, level) }"""
    assert_agree([fed(text, w=(weights(6, 2, 2, 3, 3) * 99 + 99).astype(np.uint8), level=np.uint8(77))])


def test_unpooling_puts_maxima_back_and_the_first_of_equal_ones_wins():
    model, feeds = fed("""(float[2,3,6,8] x) => (y, places, by_columns) {
        whole = Floor(x)
        maxima, places = MaxPool<kernel_shape=[2,2], strides=[2,2]>(whole)
        unused, by_columns = MaxPool<kernel_shape=[3,2], pads=[1,1,1,0], storage_order=1>(whole)
        y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(maxima, places) }""")
    assert_agree([(model, feeds)])


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grids_that_reach_far_outside(padding):
    cases = []
    for aligned in (0, 1):
        for mode, inputs in [
            *((mode, "float[2,3,5,7] x, float[2,6,4,2] grid") for mode in ("cubic", "linear", "nearest")),
            ("linear", "float[2,3,4,2,5] x, float[2,3,2,4,3] grid"),
        ]:
            attributes = f'mode="{mode}", padding_mode="{padding}", align_corners={aligned}'
            model, feeds = fed(f"({inputs}) => (y) {{ y = GridSample<{attributes}>(x, grid) }}")
            cases.append((model, feeds | {"grid": feeds["grid"] * 2}))
    assert_agree(cases, compiled=1)


def regions_model(attributes):
    text = f"""(float[2,5,7,9] x, float[6,4] regions, int64[6] owners) => (y) {{
        y = RoiAlign<output_height=2, output_width=3, spatial_scale=0.5, {attributes}>(x, regions, owners) }}"""
    model, feeds = fed(text, 16)
    return model, feeds | {"regions": REGIONS, "owners": np.array([0, 1, 1, 0, 1, 0])}


def test_regions_that_are_empty_inverted_or_outside():
    forms = [f'coordinate_transformation_mode="{each}half_pixel"' for each in ("", "output_")]
    assert_agree(
        [
            regions_model(f'mode="{mode}", sampling_ratio={ratio}, {form}')
            for form in forms
            for ratio in (0, 2)
            for mode in ("avg", "max")
        ]
    )


def test_a_region_of_no_image_or_of_too_many_samples_is_refused():
    model, feeds = regions_model("sampling_ratio=0")
    graph = read_onnx(model, SizeRequest(), pytest.fail)
    for change, message in (({"owners": np.full(6, 2)}, "outside"), ({"regions": REGIONS * 1e9}, "limit")):
        with pytest.raises(InvalidArgument, match=message):
            graph.reference(feeds | change)


def test_deformed_convolutions_in_groups():
    text = """(float[2,8,6,7] x, float[2,24,3,5] offsets, float[2,12,3,5] mask) => (y) {
        y = DeformConv<group=4, offset_group=2, strides=[2,1], dilations=[1,2], pads=[1,0,0,0]>
            (x, w, offsets, b, mask) }"""
    assert_agree([fed(text, w=weights(12, 2, 3, 2), b=weights(12))])


def test_transforms_that_pad_cut_or_take_frames():
    forms = [("", 2, 12), ("<onesided=1>", 1, 7), ("<inverse=1>", 2, 9), ("<inverse=1>", 1, 10)]
    cases = [
        fed(f"(float[2,10,3,{parts}] x) => (y) {{ y = DFT{attributes}(x, n, axis) }}", n=length, axis=1)
        for attributes, parts, length in forms
    ]
    frames = "(float[2,90,1] x) => (y) { y = STFT(x, step, window) }"
    assert_agree([fed(frames, step=7, window=weights(20)), *cases], compiled=1)


def test_fourier_transforms_of_any_length_take_little_work():
    """Primes below and above the longest direct product, their multiples, and lengths of three rounds."""
    machine, graph, rng = resolve_target("x86-avx2").variants[0], Graph(), np.random.default_rng(0)
    for i, length in enumerate([1, 2, 37, 131, 262, 400, 2048, 10007]):
        graph.inputs.append(x := Tensor(f"x{length}", (1 + i % 2, length, 3), "float32"))
        graph.outputs[f"y{length}"] = graph.add(Fourier(inverse=i % 3 == 0), x)
    feeds = {x.name: rng.standard_normal(x.shape, np.float32) for x in graph.inputs}
    primitives = primitive_graph(graph, machine)
    assert sum(node.op.multiply_adds(node) for node in primitives.nodes) < 10007**2
    found = primitives.reference(feeds)
    for name, wanted in graph.reference(feeds).items():
        np.testing.assert_allclose(found[name], wanted, 0, 1e-6 * abs(wanted).max(), err_msg=name)
    graph.outputs = {"y262": graph.outputs["y262"]}
    np.testing.assert_allclose(run_compiled(graph.pruned(), feeds)["y262"], found["y262"], 0, 1e-4)


def test_determinants_that_need_pivots_or_are_0():
    model, feeds = fed("(float[4,5,5] x) => (y) { y = Det(x) }")
    feeds["x"][0, 0, 0], feeds["x"][1, :, 2], feeds["x"][2] = 0, 0, np.eye(5)[[1, 0, 3, 4, 2]]
    assert_agree([(model, feeds)])
