"""Seeded random graphs, float or quantized, made of what exporters write. Each is calibrated on its own inputs."""

import math
import random
from dataclasses import replace

import numpy as np

from opkiln.codegen.graph import Graph, Node, Quant, Tensor, constant, evaluate_node
from opkiln.codegen.ops.arithmetic import Add, Clamp, HardSigmoid, HardSwish, Mul, Sub
from opkiln.codegen.ops.functions import LeakyRelu, Sigmoid, Tanh
from opkiln.codegen.ops.logic import Div, Maximum, PRelu
from opkiln.codegen.ops.movement import Broadcast, Concat, Gather, Pad, Reshape, Slice, Transpose
from opkiln.codegen.ops.normalization import Normalize, Softmax
from opkiln.codegen.ops.pooling import AveragePool, Mean, Pool, Reduce
from opkiln.codegen.ops.products import Conv, MatMul
from opkiln.codegen.ops.quantized import Dequantize, Quantize, Requantize
from opkiln.codegen.ops.resampling import ConvTranspose, Resize, Sampling
from opkiln.codegen.ops.selection import ArgExtreme
from opkiln.codegen.ops.windows import Sliding

CHANNELS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 24, 33, 40)
MOST_ELEMENTS = 40_000


def real_values(tensor, values):
    if tensor.quant is None:
        return values
    scales, zero_points = tensor.quant.arrays(tensor.rank)
    return ((values.astype(np.int64) - zero_points) * scales).astype(np.float32)


class Sketch:
    """A graph under construction that knows every tensor's value. `dtype` is float32, int8 or uint8."""

    def __init__(self, dtype="float32", seed=0):
        self.dtype, self.quantized = dtype, dtype != "float32"
        self.graph, self.values = Graph(), {}
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)

    def stored(self, real):
        """The values in the graph's type, and their quantization."""
        if not self.quantized:
            return np.asarray(real, np.float32), None
        quant, limits = self.quant_for(real), np.iinfo(self.dtype)
        levels = np.clip(np.rint(real / quant.scale) + quant.zero_point, limits.min, limits.max)
        return np.asarray(levels).astype(self.dtype), quant

    def quant_for(self, real):
        """A little too narrow, so that some values saturate."""
        low, high = min(real.min(), 0), max(real.max(), 0)
        scale = max(high - low, 0.05) / 265
        return Quant.of(scale, np.iinfo(self.dtype).min + min(round(-low / scale), 255))

    def input(self, *shape):
        values, quant = self.stored(self.numbers.normal(size=shape))
        tensor = Tensor(f"x{len(self.graph.inputs)}", shape, self.dtype, quant)
        self.graph.inputs.append(tensor)
        self.values[tensor] = values
        return tensor

    def constant(self, *shape, around=0.0, spread=1.0):
        values, quant = self.stored(self.numbers.normal(around, spread, shape))
        return constant(values, quant=quant)

    def value(self, tensor):
        return self.values[tensor] if tensor.data is None else tensor.data

    def add(self, op, *inputs, like=None):
        """The output has the quantization that the operator infers, or that of `like`."""
        self.graph.layer = f"n{len(self.graph.nodes)}"
        y = self.graph.add(op, *inputs, name=self.graph.layer, like=like)
        self.values[y] = evaluate_node(self.graph.nodes[-1], [self.value(x) for x in inputs])
        return y

    def compute(self, op, *inputs):
        """As `add`, with a scale that fits the result."""
        if inputs[0].quant is None:
            return self.add(op, *inputs)
        floats = tuple(Tensor("", x.shape, "float32") for x in inputs)
        y = Tensor("", op.infer(*floats).shape, "float32")
        real = evaluate_node(Node("", op, floats, y), [real_values(x, self.value(x)) for x in inputs])
        return self.add(op, *inputs, like=replace(y, dtype=self.dtype, quant=self.quant_for(real)))

    def parameters(self, x, shape, output_axis=0, bias=True):
        """Weights and a bias for a product of `x`. int8 weights have a scale for each output channel."""
        outputs = shape[output_axis]
        spread = math.sqrt(outputs / math.prod(shape))
        weights, biases = self.constant(*shape, spread=spread), self.numbers.normal(0, 0.3, outputs)
        if x.quant is None:
            return [weights, constant(biases, "float32")][: 1 + bias]
        if self.dtype == "int8":
            scales = (spread / self.numbers.uniform(50, 100, outputs)).astype(np.float32)
            quant = Quant(tuple(scales.tolist()), (0,) * outputs, output_axis)
            weights = constant(self.numbers.integers(-128, 128, shape), "int8", quant=quant)
        scales = np.broadcast_to(np.float32(weights.quant.scales) * x.quant.scale, outputs)
        quant = Quant(tuple(scales.tolist()), (0,) * outputs, 0)
        return [weights, constant(np.rint(biases / scales), "int32", quant=quant)][: 1 + bias]

    def conv(self, x, outputs, size=1, groups=1, stride=1, pad=0):
        sliding = Sliding((stride, stride), pads=((pad, pad), (pad, pad)))
        return self.compute(Conv(sliding, groups), x, *self.parameters(x, (outputs, size, size, x.shape[3] // groups)))

    def dense(self, x, outputs, bias=True):
        return self.compute(MatMul(), x, *self.parameters(x, (x.shape[-1], outputs), 1, bias))

    def channels_first(self, x):
        return self.add(Transpose((0, 3, 1, 2)), x)

    def channels_last(self, x):
        return self.add(Transpose((0, 2, 3, 1)), x)

    def concat(self, axis, *parts):
        first = parts[0]
        same = [x if x.quant == first.quant else self.add(Requantize(), x, like=first) for x in parts]
        return self.add(Concat(axis), *same)

    def shuffle(self, x, axis, groups):
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        split = self.add(Reshape((*before, groups, x.shape[axis] // groups, *after)), x)
        swap = Transpose((*range(axis), axis + 1, axis, *range(axis + 2, split.rank)))
        return self.add(Reshape(x.shape), self.add(swap, split))

    def quantize(self, x):
        return self.add(Quantize(self.dtype, self.quant_for(self.value(x))), x)

    def finish(self, *outputs):
        """The graph, and the inputs that it was calibrated on."""
        self.graph.outputs = {f"y{number}": y for number, y in enumerate(outputs)}
        return self.graph.pruned(), {x.name: self.values[x] for x in self.graph.inputs}


class RandomSketch(Sketch):
    """Each `step_` adds a few nodes to `x` and gives their result, or None where `x` does not suit it."""

    def __init__(self, dtype, seed):
        super().__init__(dtype, seed)
        self.pick, self.between = self.random.choice, self.random.randint
        self.results = []
        self.is_nchw = self.chance(0.6)

    def chance(self, probability):
        return self.random.random() < probability

    def axis(self, x):
        return (1 if self.is_nchw else 3) if x.rank == 4 and self.chance(0.5) else self.random.randrange(x.rank)

    def axes(self, x):
        return tuple(sorted(self.random.sample(range(x.rank), self.between(1, min(x.rank, 2)))))

    def divisor(self, number):
        return self.pick([d for d in range(1, number + 1) if number % d == 0])

    def on_image(self, x, layer):
        if x.rank != 4:
            return None
        return self.channels_first(layer(self.channels_last(x))) if self.is_nchw else layer(x)

    def window(self, x):
        """A size and a sliding that fit the image, and whose windows all touch it."""
        along = []
        for extent in x.shape[1:3]:
            size, dilation = self.pick([1, 1, 2, 3, 3, 3, 5]), self.pick([1, 1, 1, 2]) if extent > 4 else 1
            pads = (self.between(0, size - 1), self.between(0, size - 1)) if self.chance(0.5) else (size // 2,) * 2
            if extent + sum(pads) < (size - 1) * dilation + 1:
                size, pads = 1, (0, 0)
            along.append((size, self.pick([1, 1, 1, 2, 3]), dilation, pads))
        if self.chance(0.6) and x.shape[2] >= x.shape[1]:
            along[1] = along[0]
        size, *sliding = zip(*along, strict=True)
        return size, Sliding(*sliding)

    def step_conv(self, x):
        def layer(x):
            groups = self.pick([1, 1, x.shape[3], self.divisor(x.shape[3])])
            outputs = self.pick(CHANNELS if groups == 1 else [1, 1, 1, 2] if groups == x.shape[3] else [1, 3, 8, 9])
            size, sliding = self.window(x) if groups == x.shape[3] or self.chance(0.5) else ((1, 1), Sliding())
            shape = (outputs * groups, *size, x.shape[3] // groups)
            return self.compute(Conv(sliding, groups), x, *self.parameters(x, shape, bias=self.chance(0.8)))

        return self.on_image(x, layer)

    def step_conv_transpose(self, x):
        def layer(x):
            size, stride, groups = self.between(2, 4), self.between(1, 2), self.pick([1, self.divisor(x.shape[3])])
            op = ConvTranspose(Sliding((stride, stride), pads=((self.between(0, 1), 0),) * 2), groups)
            return self.compute(
                op, x, *self.parameters(x, (groups * self.between(1, 5), size, size, x.shape[3] // groups))
            )

        return self.on_image(x, layer)

    def step_pool(self, x):
        def layer(x):
            size, sliding = self.window(x) if self.chance(0.8) else (x.shape[1:3], Sliding())
            if self.chance(0.5):
                return self.add(Pool("max", size, sliding), x)
            return self.compute(AveragePool(size, sliding, self.pick([sliding.pads, Sliding().pads])), x)

        return self.on_image(x, layer)

    def step_padded_window(self, x):
        if x.rank != 4:
            return None
        pads = [(self.between(0, 2), self.between(0, 1)) for _ in range(2)]
        order = ((0, 0), (0, 0), *pads) if self.is_nchw else ((0, 0), *pads, (0, 0))
        zero, lowest = (x.quant.zero_point, np.iinfo(x.dtype).min) if x.quant else (0, -2)
        padded = self.add(Pad(order, self.pick([zero, zero, lowest])), x)
        return self.pick([self.step_conv, self.step_pool])(padded)

    def step_sliced_groups(self, x):
        def layer(x):
            share, outputs = self.divisor(x.shape[3]), self.between(1, 9)
            parts, first = [], None
            for start in range(0, x.shape[3], share)[:4]:
                part = self.add(Slice(3, start, share), x)
                parameters = self.parameters(part, (outputs, 1, 1, share))
                parts.append(
                    self.add(Conv(), part, *parameters, like=first)
                    if first
                    else self.compute(Conv(), part, *parameters)
                )
                first = parts[0]
            return self.concat(3, *parts)

        return self.on_image(x, layer)

    def step_shuffle_block(self, x):
        axis = 1 if self.is_nchw else 3
        if x.rank != 4 or x.shape[axis] % 2:
            return None
        half = x.shape[axis] // 2
        for _ in range(self.between(1, 3)):
            cuts = [(0, half, 1), (half, half, 1)] if self.chance(0.5) else [(0, half, 2), (1, half, 2)]
            kept, changed = (self.add(Slice(axis, *cut), x) for cut in cuts)
            changed = self.step_activation(self.on_image(changed, lambda x: self.conv(x, half)))
            x = self.concat(axis, kept, changed)
            x = self.shuffle(x, axis, 2) if self.chance(0.5) else x
        return x

    def step_shuffle(self, x):
        axis = self.axis(x)
        if self.chance(0.3):
            return self.add(Gather(axis), x, constant(self.numbers.permutation(x.shape[axis])))
        return self.shuffle(x, axis, self.divisor(x.shape[axis]))

    def step_dense(self, x):
        if x.rank < 2 or self.chance(0.3):
            x = self.add(Reshape((x.shape[0], x.size // x.shape[0])), x)
        return self.dense(x, self.pick(CHANNELS), bias=self.chance(0.7))

    def step_attention(self, x):
        if x.rank < 2 or x.size * x.shape[-2] > MOST_ELEMENTS * x.shape[-1]:
            return None
        keys = self.add(Transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2)), self.compute(Tanh(), x))
        scores = self.compute(MatMul(), self.compute(Sigmoid(), x), keys)
        return self.compute(MatMul(), self.add(Softmax(x.rank - 1), scores), x)

    def step_activation(self, x):
        ops = [Clamp(0), Clamp(0), Clamp(-0.5, 1.5), HardSwish(), HardSigmoid(0.2, 0.5), Sigmoid(), LeakyRelu(0.1)]
        if self.chance(0.15):
            return self.compute(Mul(), x, self.compute(self.pick([HardSigmoid(1 / 6, 0.5), Sigmoid()]), x))
        return self.pick([self.compute, self.compute, self.add])(self.pick(ops), x)

    def step_arithmetic(self, x):
        axis = self.axis(x)
        shapes = [(), (x.shape[axis], *[1] * (x.rank - 1 - axis)), x.shape[self.between(0, x.rank) :]]
        other = self.constant(*self.pick(shapes), around=1, spread=0.15)
        op = self.pick([Add(), Sub(), Mul(), PRelu(), Maximum(), *([] if x.quant else [Div()])])
        return self.compute(op, *((other, x) if isinstance(op, Add | Sub | Mul) and self.chance(0.3) else (x, other)))

    def step_two_tensors(self, x):
        twins = [y for y in self.results if y.shape == x.shape]
        if self.chance(0.3):
            other = self.compute(Sigmoid(), self.compute(Mean(self.axes(x)), x))
            other = self.add(Broadcast(x.shape), other) if self.chance(0.3) else other
        elif self.chance(0.2):
            other = self.input(*x.shape[self.between(0, x.rank) :])
        else:
            other = self.pick(twins or [x])
        return self.compute(self.pick([Add(), Add(), Sub(), Mul(), Maximum()]), *self.random.sample([x, other], 2))

    def step_concat(self, x):
        axis = self.axis(x)

        def others(y):
            return y.rank, y.shape[:axis], y.shape[axis + 1 :]

        fitting = [x, self.step_activation(x), *(y for y in self.results if others(y) == others(x))]
        if self.chance(0.2):
            fitting.append(self.constant(*x.shape))
        parts = self.random.sample([x, *self.random.choices(fitting, k=2)], self.between(2, 3))
        return self.concat(axis, *parts)

    def step_slice(self, x):
        axis, step = self.axis(x), self.pick([1, 1, 1, 2, 3, -1, -2])
        start = self.random.randrange(x.shape[axis])
        available = len(range(start, x.shape[axis] if step > 0 else -1, step))
        return self.add(Slice(axis, start, self.pick([available, self.between(1, available)]), step), x)

    def step_gather(self, x):
        axis = self.axis(x)
        shape = self.pick([(3,), (2, 2), (5,), ()] if x.rank > 1 else [(3,)])
        return self.add(Gather(axis), x, constant(self.numbers.integers(-x.shape[axis], x.shape[axis], shape)))

    def step_pad(self, x):
        pads = tuple((self.between(0, 2), self.between(0, 2)) if self.chance(0.4) else (0, 0) for _ in x.shape)
        return self.add(Pad(pads, self.between(0, 1), self.pick(["constant", "constant", "edge", "reflect"])), x)

    def step_transpose(self, x):
        return self.add(Transpose(tuple(self.random.sample(range(x.rank), x.rank))), x)

    def step_reshape(self, x):
        axis = self.axis(x)
        before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        factor, first = self.divisor(extent), self.divisor(x.size)
        second = self.divisor(x.size // first)
        split, merged = (
            (*before, factor, extent // factor, *after),
            (*before, extent * math.prod(after[:1]), *after[1:]),
        )
        return self.add(Reshape(self.pick([split, merged, merged, (1, first, second, x.size // first // second)])), x)

    def step_reduce(self, x):
        axes = self.axes(x)
        if self.chance(0.5):
            return self.compute(Mean(axes), x)
        return self.add(Reduce(self.pick(["max", "min"] if x.quant else ["max", "min", "sum"]), axes), x)

    def step_normalize(self, x):
        # A large epsilon keeps the rounding errors of nearly equal values from being blown up.
        return self.add(Softmax(self.axis(x)) if x.quant or self.chance(0.5) else Normalize(self.axes(x), 0.1), x)

    def step_resize(self, x):
        axes, linear, factor = self.axes(x), self.chance(0.5), self.pick([2, 2, 1.5, 0.5])
        places = {axis: np.arange(math.ceil(x.shape[axis] * factor)) / factor for axis in axes}
        samplings = {axis: Sampling.of(each if linear else np.floor(each), linear) for axis, each in places.items()}
        return self.add(Resize(tuple(map(samplings.get, range(x.rank)))), x)

    def step_float_island(self, x):
        """What a quantizer leaves in float: a function of one tensor, and movements."""
        if x.quant is None:
            return None
        y = self.add(Dequantize(), x)
        moves = [self.step_transpose, self.step_reshape, self.step_slice, lambda x: x, lambda x: x]
        y = self.pick(moves)(y)
        if self.chance(0.7):
            y = self.add(Mul(), self.step_activation(y), self.add(Add(), y, constant(0.25, "float32")))
        return self.quantize(self.pick(moves)(y))

    def grow(self, steps):
        image, channels = (self.between(1, 13), self.between(1, 19)), self.pick(CHANNELS)
        batch = self.pick([1, 1, 1, 2, 3])
        x = self.input(batch, channels, *image) if self.is_nchw else self.input(batch, *image, channels)
        self.results.append(x)
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        kinds += [self.step_conv] * 5 + [self.step_activation, self.step_arithmetic, self.step_two_tensors] * 2
        while len(self.results) <= steps:
            y = self.pick(kinds)(self.results[-1] if self.chance(0.75) else self.pick(self.results))
            if y and y.rank <= 5 and y.size <= MOST_ELEMENTS and abs(real_values(y, self.value(y))).max() < 50:
                self.results.append(y)

    def outputs(self):
        read = {x for node in self.finish(*self.results)[0].nodes for x in node.inputs}
        outputs = [y for y in self.results if y not in read]
        odd = [self.pick(self.results), self.results[0], outputs[0], self.constant(2, 3)]
        if self.quantized:  # in float, rounding may decide between nearly equal values
            x = self.pick(self.results)
            odd += [self.add(ArgExtreme("max", self.axis(x)), x), self.add(Dequantize(), self.results[-1])]
        return outputs + [y for y in odd if self.chance(0.2)]


def random_graph(seed, steps=8):
    """A graph and inputs for it. The seed also chooses the type: half of the graphs are float."""
    sketch = RandomSketch(("float32", "int8", "float32", "uint8")[seed % 4], seed)
    sketch.grow(steps)
    return sketch.finish(*sketch.outputs())


def random_network(seed):
    """As `random_graph`, but a few layers on an image so large that they run in bands, or by Winograd's method."""
    sketch = RandomSketch(("float32", "int8", "float32", "uint8")[seed % 4], seed)
    sketch.is_nchw, pick, between = False, sketch.pick, sketch.between
    x = sketch.input(pick([1, 1, 2]), between(30, 90), between(30, 90), pick([3, 8, 16, 20]))
    for _ in range(between(2, 3)):
        wide = sketch.conv(x, pick([16, 24, 35, 48, 64]), pick([1, 1, 3]), pad=pick([0, 0, 1]))
        y, channels, size = sketch.step_activation(wide), wide.shape[3], pick([3, 3, 5])
        if sketch.chance(0.3):
            y = pick([sketch.step_pool, sketch.step_conv, sketch.step_padded_window])(y)
        else:
            y = sketch.conv(y, channels, size, channels, pick([1, 1, 2]), size // 2)
        y = sketch.conv(y, x.shape[3] if sketch.chance(0.5) else pick(CHANNELS))
        x = sketch.compute(Add(), x, y) if y.shape == x.shape else y
        if min(x.shape[1:3]) < 3:
            break
    return sketch.finish(x)


def assert_same_outputs(actual, expected, context=""):
    """Integers are equal, and floats differ by no more than the order of their sums can explain."""
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        found, message = actual[name], f"output {name} of\n{context}"
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), message
        if wanted.dtype.kind == "f":
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(found, wanted, rtol=0, atol=2e-5 * largest, err_msg=message)
        else:
            np.testing.assert_array_equal(found, wanted, err_msg=message)
