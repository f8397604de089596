"""Each rewrite does its work where it may, declines where it may not, and keeps the graph's results."""

import math

import numpy as np
import pytest
from support.random_graphs import Sketch, assert_same_outputs

from opkiln.codegen.graph import Quant, Tensor, constant
from opkiln.codegen.ops.arithmetic import Add, Cast, Clamp, HardSigmoid, HardSwish, Mul, Sub
from opkiln.codegen.ops.attention import Attention
from opkiln.codegen.ops.functions import Erf, Floor, Gelu, Neg, Rsqrt, Sigmoid, Sqrt, Tanh
from opkiln.codegen.ops.logic import Div, Maximum, Minimum, Pow
from opkiln.codegen.ops.movement import Broadcast, Concat, Gather, Pad, Reshape, Slice, Transpose
from opkiln.codegen.ops.normalization import Normalize, Softmax
from opkiln.codegen.ops.pooling import AveragePool, Mean, Pool
from opkiln.codegen.ops.products import Conv, MatMul
from opkiln.codegen.ops.quantized import Dequantize, Quantize
from opkiln.codegen.ops.resampling import ConvTranspose, Resize, Sampling
from opkiln.codegen.ops.selection import ArgExtreme
from opkiln.codegen.ops.windows import Sliding
from opkiln.codegen.passes import PASSES, optimize
from opkiln.errors import InvalidArgument

every_type = pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])

BORDER = ((0, 0), (1, 1), (1, 1), (0, 0))


def optimized(sketch, *outputs):
    graph, feeds = sketch.finish(*outputs)
    result = optimize(graph)
    assert_same_outputs(result.reference(feeds), graph.reference(feeds), result)
    assert [y.quant for y in result.outputs.values()] == [y.quant for y in outputs]
    return result


def labels(sketch, *outputs):
    return " ".join(node.op.label for node in optimized(sketch, *outputs).nodes)


def ops(sketch, *outputs):
    return [node.op for node in optimized(sketch, *outputs).nodes]


def number(value):
    return constant(value, "float32")


def nchw_conv(s, x, outputs, **options):
    return s.channels_first(s.conv(s.channels_last(x), outputs, **options))


def test_every_pass_is_dumped_by_name():
    s, stages = Sketch(), []
    graph, _ = s.finish(s.add(Sigmoid(), s.input(3)))
    optimize(graph, lambda name, text: stages.append((name, "Sigmoid" in text)))
    assert stages == [(rewrite.__name__, True) for rewrite in PASSES]


def test_constants_fold():
    s = Sketch()
    folded = s.add(Sigmoid(), s.add(Transpose((1, 0)), s.constant(3, 2)))
    assert labels(s, s.add(Add(), s.input(2, 3), folded), folded) == "Add"


def test_a_huge_constant_is_refused_by_name():
    s = Sketch()
    huge = s.graph.add(Broadcast((2**28 + 1,)), s.constant(1), name="big")
    with pytest.raises(InvalidArgument, match=r"'big' folds to a constant .* 1 GiB"):
        optimize(s.finish(huge)[0])


def test_identities_and_empty_tensors_cost_nothing():
    s = Sketch()
    x = y = s.input(2, 3)
    for op in (Clamp(), Cast("float32"), Reshape((2, 3)), Transpose((0, 1)), Slice(1, 0, 3), Pad(((0, 0), (0, 0)))):
        y = s.add(op, y)
    y = s.add(Mul(), number(1), s.add(Sub(), y, number([0, 0, 0])))
    empty = s.add(Sigmoid(), s.add(Slice(0, 0, 0), x))
    assert labels(s, s.add(Concat(0), empty, y), empty) == ""
    assert labels(s, s.add(Sub(), number(0), x), s.add(Div(), number(1), x)) == "Sub Div"


def test_a_new_scale_on_the_same_numbers_is_kept():
    s = Sketch("int8")
    turned = s.add(Transpose((1, 0)), s.input(4, 6), like=Tensor("", (), "int8", Quant.of(0.5, 3)))
    y = s.add(Reshape((24,)), s.add(Transpose((1, 0)), turned))
    optimized(s, y, s.add(Dequantize(), y))


def test_scales_along_an_axis_stay_on_their_axis():
    s = Sketch()
    q = s.add(Quantize("int8", Quant((0.1, 0.02, 0.5), (0, 3, -4), 1)), s.add(Transpose((1, 0)), s.input(3, 3)))
    optimized(s, s.add(Transpose((1, 0)), s.add(Dequantize(), s.add(Transpose((1, 0)), q))))


def test_equal_work_is_done_once():
    s = Sketch()
    x = s.input(5)
    assert labels(s, *(s.add(Tanh(), s.add(Add(), x, number(value))) for value in (2, 2, 3))) == "Add Tanh Add Tanh"


def test_operands_broadcast_by_themselves():
    s = Sketch()
    spread = s.add(Broadcast((4, 5)), s.input(5))
    assert labels(s, s.add(Add(), s.input(4, 5), spread)) == "Add"
    assert labels(s, s.add(Add(), spread, spread)) == "Broadcast Add"


def test_chains_of_views_merge():
    s = Sketch()
    x = s.input(4, 1, 12)
    assert ops(s, s.add(Reshape((48,)), s.add(Reshape((6, 8)), x))) == [Reshape((48,))]
    assert ops(s, s.add(Transpose((1, 0, 2)), x)) == [Reshape((1, 4, 12))]
    assert ops(s, s.add(Slice(2, 3, 2, -2), s.add(Slice(2, 1, 5, 2), x))) == [Slice(2, 7, 2, -4)]
    assert ops(s, s.add(Gather(2), x, constant([-10, 5, 8]))) == [Slice(2, 2, 3, 3)]
    odd = s.add(Gather(3), s.add(Reshape((4, 1, 6, 2)), x), constant(1))
    assert ops(s, odd) == [Slice(2, 1, 6, 2)]


@every_type
def test_only_the_edges_keep_a_transpose(dtype):
    s = Sketch(dtype)
    x = nchw_conv(s, s.compute(Sigmoid(), s.input(2, 3, 6, 7)), 8)
    gate = s.compute(Sigmoid(), nchw_conv(s, s.compute(Mean((2, 3)), x), 8))
    x = s.compute(Add(), s.compute(Mul(), x, gate), s.constant(8, 1, 1))
    x = s.add(Pad(((0, 0), (1, 0), (0, 0), (0, 2)), 1), s.add(Slice(1, 2, 5), s.concat(1, x, s.add(Clamp(0), x))))
    x = s.add(Resize((None, None, Sampling.of([0, 0.5, 1, 4.5], linear=True), None)), s.add(Softmax(1), x))
    x = nchw_conv(s, s.add(Gather(3), x, constant([0, 5, 1])), 5)
    found = labels(s, s.add(ArgExtreme("max", 1), x), s.compute(Tanh(), x)).split()
    assert found[:3] == ["Sigmoid", "Transpose", "Conv"]
    assert found[-1] == "Transpose"
    assert found.count("Transpose") == 2


def test_an_ordered_mean_keeps_its_order():
    s = Sketch()
    x = s.channels_first(s.input(1, 3, 4, 5))
    assert Mean((1, 2), ordered=True) in ops(s, s.add(Mean((2, 3), ordered=True), x))
    assert Mean((1, 2), ordered=True) in ops(s, s.add(Mean((1, 2), ordered=True), x))


def test_tensors_keep_their_names_where_they_keep_their_values():
    s = Sketch()
    conv = s.conv(s.input(1, 4, 4, 3), 5)
    relu = s.add(Clamp(0), s.channels_first(conv))
    nodes = optimized(s, relu).nodes
    assert [node.output.name for node in nodes] == [conv.name, f"{relu.name}/transposed", relu.name]
    assert nodes[1].name == relu.name


def test_depth_to_space_between_convolutions_is_one_copy():
    s = Sketch()
    x = s.add(Reshape((1, 3, 2, 2, 4, 5)), nchw_conv(s, s.channels_first(s.input(1, 4, 5, 3)), 12))
    x = s.add(Reshape((1, 3, 8, 10)), s.add(Transpose((0, 1, 4, 2, 5, 3)), x))
    y = s.conv(s.channels_last(s.add(Clamp(0), x)), 4)
    assert labels(s, y).count("Transpose") == 1


def test_an_attention_block_keeps_its_layout():
    s = Sketch()
    x = s.input(2, 5, 12)
    q, k, v = (s.add(Reshape((2, 5, 4, 3)), s.dense(x, 12)) for _ in range(3))
    q = s.add(Div(), s.add(Transpose((0, 2, 1, 3)), q), number(math.sqrt(3)))
    weights = s.add(Softmax(3), s.add(MatMul(), q, s.add(Transpose((0, 2, 3, 1)), k)))
    heads = s.add(MatMul(), weights, s.add(Transpose((0, 2, 1, 3)), v))
    merged = s.add(Reshape((2, 5, 12)), s.add(Transpose((0, 2, 1, 3)), heads))
    found = ops(s, s.add(Normalize((2,), 1e-5), s.add(Add(), x, merged)))
    assert [op.label for op in found].count("Transpose") == 4
    assert {Attention(), Normalize((2,), 1e-5)} <= set(found)
    assert not {Div(), Mul()} & set(found)


def test_a_residual_sum_is_not_transposed_for_one_branch():
    s = Sketch()
    y = s.add(Add(), s.input(2, 5, 6), s.add(Transpose((0, 2, 1)), s.input(2, 6, 5)))
    assert labels(s, s.dense(y, 3)) == "Transpose Add MatMul"


@every_type
def test_pads_merge_only_with_the_right_value(dtype):
    s = Sketch(dtype)
    x = s.input(1, 6, 7, 4)
    zero, lowest = (x.quant.zero_point, np.iinfo(dtype).min) if x.quant else (0, -np.inf)
    zeros, floor, others = (s.add(Pad(BORDER, value), x) for value in (zero, lowest, zero + 1))
    average, largest = AveragePool((3, 3), Sliding(pads=((1, 0), (0, 0)))), Pool("max", (3, 3))
    assert labels(s, s.conv(zeros, 3, 3), s.add(average, zeros), s.add(largest, floor)) == "Conv AveragePool Pool"
    assert labels(s, s.conv(others, 3, 3), s.add(largest, zeros)) == "Pad Pad Conv Pool"
    assert labels(s, s.add(largest, s.add(Pad(BORDER, zero), s.add(Clamp(0), x)))) == "Clamp Pool"
    planes = s.add(Pad(((0, 0), (0, 0), (1, 1), (1, 1)), zero), x)
    assert labels(s, s.conv(s.channels_last(planes), 3, 3)) == "Transpose Conv"


def test_a_pad_merges_into_a_convolution_along_one_axis():
    s = Sketch()
    causal = s.add(Pad(((0, 0), (2, 0), (0, 0))), s.input(1, 9, 4))
    y = s.add(Conv(), s.add(Reshape((1, 1, 11, 4)), causal), s.constant(5, 1, 3, 4))
    assert ops(s, y) == [Reshape((1, 1, 9, 4)), Conv(Sliding(pads=((0, 0), (2, 0))))]


@every_type
def test_an_average_of_the_whole_image_is_a_mean(dtype):
    s = Sketch(dtype)
    assert ops(s, s.compute(AveragePool((5, 3), Sliding((2, 2))), s.input(2, 5, 3, 4))) == [Mean((1, 2))]


@pytest.mark.parametrize("op", [Conv(groups=2), ConvTranspose(Sliding((2, 2)), 2), MatMul()], ids=str)
def test_batch_norm_folds_into_the_product_before_it(op):
    s = Sketch()
    x = s.input(1, 4, 5, 4)
    y = product = s.add(op, x, s.constant(4, 6) if op == MatMul() else s.constant(6, 2, 2, 2))
    for step in (Sub(), Div(), Mul(), Add()):
        y = s.add(step, y, s.constant(6, around=2, spread=0.2))
    y = s.add(Sub(), number(1), y)
    assert ops(s, y) == [op]
    assert len(ops(s, y, product)) > 1
    assert ops(s, s.add(Mul(), product, s.constant(product.shape[2], 1))) == [op, Mul()]


def test_input_normalisation_folds_its_scale_and_keeps_its_shift():
    s = Sketch()
    x = s.input(1, 4, 6, 6)

    def normalised(mean):
        centered = s.add(Sub(), x, s.constant(4, 1, 1, around=mean))
        return s.channels_last(s.add(Div(), centered, s.constant(4, 1, 1, around=3, spread=0.1)))

    assert labels(s, s.conv(normalised(1), 6, 3, groups=2)) == "Sub Transpose Conv"
    assert labels(s, s.dense(normalised(1), 6)) == "Sub Transpose MatMul"
    assert labels(s, s.conv(normalised(1), 6, 3, pad=1)) == "Sub Transpose Conv"
    assert labels(s, s.conv(normalised(1e5), 6, 3)) == "Sub Transpose Conv"


def test_division_becomes_a_product_unless_its_last_bit_matters():
    s = Sketch()
    quotient = s.add(Div(), s.input(9), number(41))
    assert labels(s, quotient) == "Div"
    assert labels(s, s.add(Floor(), s.add(Div(), s.input(9), number(8)))) == "Mul Floor"
    assert labels(s, s.add(Softmax(0), s.add(Add(), quotient, s.input(9)))) == "Mul Add Softmax"
    assert labels(s, s.add(Floor(), quotient)) == "Div Floor"
    assert labels(s, s.add(Quantize("int8", Quant.of(0.1, 0)), quotient)) == "Div Quantize"
    assert labels(s, s.add(Div(), s.input(9), number(0))) == "Div"


def test_clamps_merge():
    s = Sketch()
    x = s.input(50)
    assert ops(s, s.add(Minimum(), s.add(Maximum(), number(0), x), number(0.5))) == [Clamp(0, 0.5)]
    assert ops(s, s.add(Clamp(1, 2), s.add(Clamp(-1, 0), x))) == [Clamp(1, 1)]


def test_spelled_out_hardswish_is_one_node():
    s = Sketch()
    x = s.add(Tanh(), s.input(50))
    gate = s.add(Clamp(0, 6), s.add(Add(), x, number(3)))
    assert ops(s, s.add(Mul(), s.add(HardSigmoid(0.2, 0.5), x), x))[1:] == [HardSwish(0.2, 0.5)]
    assert ops(s, s.add(Div(), s.add(Mul(), x, gate), number(6)))[1:] == [HardSwish()]
    assert ops(s, s.add(Mul(), x, s.add(Mul(), gate, number(1 / 6))))[1:] == [HardSwish()]
    assert "HardSwish" not in labels(s, s.add(Mul(), s.input(50), gate))


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize("error", [1, 1.01])
def test_spelled_out_gelu_is_one_node(approximate, error):
    s = Sketch()
    x = s.input(50)
    if approximate:
        cubic = s.add(Add(), x, s.add(Mul(), number(0.044715 * error), s.add(Pow(), x, number(3))))
        gate = s.add(Tanh(), s.add(Mul(), cubic, number(math.sqrt(2 / math.pi))))
    else:
        gate = s.add(Erf(), s.add(Div(), x, number(math.sqrt(2) * error)))
    gate, half = s.add(Add(), gate, number(1)), number(0.5)
    for y in (s.add(Mul(), s.add(Mul(), x, gate), half), s.add(Mul(), s.add(Mul(), half, x), gate)):
        assert (ops(s, y) == [Gelu(approximate)]) == (error == 1)


def test_spelled_out_layer_norm_is_one_node():
    s = Sketch()
    x = s.input(3, 4, 10)
    deviation = s.add(Sub(), x, s.add(Mean((2,)), x))

    def variance(square, axes):
        return s.add(Add(), s.add(Mean(axes), square), number(0.25))

    by_power, by_product = s.add(Pow(), deviation, number(2)), s.add(Mul(), deviation, deviation)
    assert ops(s, s.add(Div(), deviation, s.add(Sqrt(), variance(by_power, (2,))))) == [Normalize((2,), 0.25)]
    assert ops(s, s.add(Mul(), s.add(Rsqrt(), variance(by_product, (2,))), deviation)) == [Normalize((2,), 0.25)]
    across = s.add(Div(), deviation, s.add(Sqrt(), variance(by_power, (1,))))
    assert ops(s, across) == [Mean((2,)), Sub(), Normalize((1,), 0.25, centered=False)]


def test_spelled_out_rms_norm_is_one_node():
    s = Sketch()
    x = s.input(3, 4, 10)
    power = s.add(Add(), s.add(Mean((2,)), s.add(Pow(), x, number(2))), number(0.25))
    factors = s.add(Div(), number(1), s.add(Sqrt(), power)), s.add(Pow(), power, number(-0.5)), s.add(Rsqrt(), power)
    for factor in factors:
        assert ops(s, s.add(Mul(), x, factor)) == [Normalize((2,), 0.25, centered=False)]
    assert "Normalize" not in labels(s, s.add(Mul(), x, s.add(Div(), number(2), s.add(Sqrt(), power))))
    assert "Normalize" not in labels(s, s.add(Mul(), s.input(3, 4, 10), factors[0]))


def test_a_rotary_embedding_joins_no_halves():
    s = Sketch()
    x, cos, sin = s.input(2, 3, 8), s.input(3, 8), s.input(3, 8)
    first, second = (s.add(Slice(2, start, 4), x) for start in (0, 4))

    def rotated(negated, other):
        turned = s.add(Concat(2), s.add(Neg(), negated), other)
        return s.add(Add(), s.add(Mul(), sin, turned), s.add(Mul(), x, cos))

    assert "Concat" not in labels(s, rotated(second, first))
    assert "Concat" in labels(s, rotated(first, second))


def every_value(dtype):
    s = Sketch(dtype)
    x = s.input(16, 16)
    s.values[x] = np.arange(256).astype(dtype).reshape(16, 16)
    return s, x, s.add(Dequantize(), x)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_float_function_of_one_byte_is_a_table(dtype):
    s, x, real = every_value(dtype)
    y = s.add(Div(), s.add(Mul(), real, s.add(Sigmoid(), real)), number(3))
    assert labels(s, s.quantize(y)) == "Lookup"
    assert labels(s, s.compute(Mul(), x, s.compute(Sigmoid(), x))) == "Lookup"
    moved = s.add(Slice(0, 1, 9), s.add(Tanh(), s.add(Transpose((1, 0)), real)))
    assert "uantize" not in labels(s, s.quantize(moved))
    assert labels(s, s.quantize(s.add(Mul(), real, number(np.arange(16))))) == "Dequantize Mul Quantize"


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_tables_give_way_to_arithmetic_with_the_same_bytes(dtype):
    s, x, real = every_value(dtype)
    assert labels(s, s.add(Quantize(dtype, x.quant), real)) == ""
    assert labels(s, s.add(Quantize(dtype, Quant.of(x.quant.scale / 2, 7)), real)) == "Requantize"
    assert labels(s, s.add(Quantize(dtype, x.quant), s.add(Clamp(0, 1), real))) == "Clamp"
    assert labels(s, s.add(Cast(dtype), s.add(Clamp(0, 1), x))) == "Clamp Cast"


def test_movements_between_dequantize_and_quantize_move_integers():
    s = Sketch("int8")
    a, b = (s.add(Dequantize(), s.input(1, 4, 4, channels)) for channels in (3, 50))
    pooled = s.add(Pool("max", (2, 2)), s.add(Pad(BORDER), a))
    joined = s.add(Pad(BORDER, 0.3), s.add(Concat(3), a, b, number(np.ones((1, 4, 4, 2)))))
    result = optimized(s, s.quantize(pooled), s.quantize(joined))
    assert {node.output.dtype for node in result.nodes} == {"int8"}


@every_type
def test_convolutions_of_slices_become_one(dtype):
    s = Sketch(dtype)
    x = s.input(1, 5, 5, 12)

    def groups(starts, like):
        parts = [s.add(Slice(3, start, 4), x) for start in starts]
        convs = [s.add(Conv(), part, *s.parameters(part, (5, 1, 1, 4)), like=like) for part in parts]
        return s.concat(3, *(s.add(Clamp(0), conv) for conv in convs))

    assert ops(s, groups([0, 4, 8], x)) == [Conv(groups=3), Clamp(0)]
    assert labels(s, groups([4, 0, 8], x)).count("Conv") == 3


def test_convolutions_with_scales_of_their_own_stay_apart():
    s = Sketch("int8")
    x = s.input(1, 5, 5, 8)
    y = s.concat(3, *(s.conv(s.add(Slice(3, start, 4), x), 5) for start in (0, 4)))
    assert labels(s, y).count("Conv") == 2


def test_an_activation_of_a_concatenation_joins_its_parts():
    s = Sketch("uint8")
    x = s.input(1, 3, 3, 4)
    y = s.compute(Tanh(), s.concat(3, s.add(Pool("max", (1, 1)), x), x))
    assert labels(s, y) == "Pool Tanh Tanh Concat"


@every_type
def test_a_shuffle_ends_in_the_weights_on_either_side(dtype):
    s = Sketch(dtype)
    x = s.input(1, 6, 6, 12)
    y = s.compute(Maximum(), s.conv(s.shuffle(x, 3, 3), 12, 3, groups=12), s.constant(12))
    assert labels(s, s.conv(s.add(Pool("max", (2, 2)), y), 5)) == "Conv Maximum Pool Conv"
    y = s.shuffle(s.compute(Maximum(), s.conv(x, 12), s.constant(12)), 3, 4)
    assert labels(s, s.conv(y, 8, groups=4)) == "Conv Maximum Conv"


def test_a_shuffle_between_groups_moves_to_the_smaller_tensor():
    s = Sketch()
    y = s.conv(s.shuffle(s.input(1, 7, 7, 12), 3, 3), 12, 3, groups=12, stride=2)
    assert labels(s, s.conv(y, 6, groups=3)) == "Conv Reshape Transpose Reshape Conv"


@every_type
def test_flattening_planes_folds_into_the_dense_layer(dtype):
    s = Sketch(dtype)
    flat = s.add(Reshape((2, 60)), s.channels_first(s.input(2, 3, 4, 5)))
    assert labels(s, s.dense(flat, 7)) == "Reshape MatMul"


@pytest.mark.parametrize("split", ["halves of a shuffle", "every other channel"])
def test_split_and_shuffle_blocks_copy_only_unbroken_runs(split):
    s = Sketch()
    image = s.channels_first(s.input(1, 3, 3, 4))
    x = s.concat(1, nchw_conv(s, image, 8), nchw_conv(s, image, 8))
    for _ in range(4):
        if split == "halves of a shuffle":
            kept, changed = (s.add(Slice(1, start, 8), s.shuffle(x, 1, 2)) for start in (0, 8))
        else:
            pairs = s.add(Reshape((2, 1, 8, 3, 3)), s.add(Transpose((1, 0, 2)), s.add(Reshape((8, 2, 9)), x)))
            kept, changed = (s.add(Gather(0), pairs, constant(index)) for index in (0, 1))
        x = s.concat(1, kept, s.add(Clamp(0), nchw_conv(s, changed, 8)))
    nodes = optimized(s, s.conv(s.channels_last(x), 3)).nodes
    slices = [node for node in nodes if isinstance(node.op, Slice)]
    assert {node.op.label for node in nodes} == {"Conv", "Clamp", "Slice", "Concat"}
    assert {node.op.step for node in slices} == {1}
    assert sum(node.op.count for node in slices) == 5 * 8  # each channel is copied once, for the layer that reads it


@every_type
@pytest.mark.parametrize(
    ("image", "stride", "dilation", "kept"),
    [((1, 6), 1, 1, (1, 3)), ((2, 1), 2, 1, (2, 1)), ((4, 5), 1, 4, (1, 3)), ((2, 2), 1, 1, (3, 3))],
)
def test_taps_that_meet_only_padding_are_dropped(dtype, image, stride, dilation, kept):
    s = Sketch(dtype)
    x, op = s.input(1, *image, 4), Conv(Sliding((stride,) * 2, (dilation,) * 2, ((dilation,) * 2,) * 2))
    (node,) = optimized(s, s.compute(op, x, *s.parameters(x, (5, 3, 3, 4)))).nodes
    assert node.inputs[1].shape[1:3] == kept


@pytest.mark.parametrize(("factor", "order"), [(2, "Resize Transpose"), (4, "Transpose Resize")])
def test_a_last_large_enlargement_comes_after_the_transpose(factor, order):
    s = Sketch()
    sampling = Sampling.of(np.arange(3 * factor) / factor, linear=True)
    y = s.add(Resize((None, None, sampling, sampling)), s.channels_first(s.conv(s.input(1, 3, 3, 4), 5)))
    assert labels(s, y) == f"Conv {order}"
