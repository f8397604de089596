"""Seeded random ONNX models. A node is kept if ONNX Runtime takes it and its values stay moderate.

In the quantized half every scale is a power of two. ONNX Runtime's float arithmetic is then exact, so integer kernels
must give its very numbers.
"""

import random

import numpy as np
from onnx import helper
from support.onnx_models import in_onnx_runtime, model_of

MOST_ELEMENTS = 6000
OPSET = 21


class RandomModel:
    """Each `step_` gives the text of a few nodes that make `@` from the tensor `x`, or None if `x` does not suit it."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.pick, self.between = self.random.choice, self.random.randint
        self.quantized = bool(seed % 2)
        self.constants, self.values, self.lines = {}, {}, []
        shape = (self.pick([1, 1, 2]), self.pick([1, 3, 4, 8, 17]), self.between(1, 9), self.between(2, 12))
        self.feeds = {"x": self.numbers.normal(size=shape).astype(np.float32)}
        self.values |= self.feeds
        if self.quantized:
            assert self.add("@ = Identity(x)")
            del self.values["x"]

    def constant(self, values, dtype=np.int64):
        self.constants[name := f"c{len(self.constants)}"] = np.asarray(values, dtype)
        return name

    def weights(self, *shape, scale=2.0**-6):
        """The name of a float32 tensor."""
        if not self.quantized:
            return self.constant(self.numbers.normal(0, 32 * scale, shape), np.float32)
        levels = self.constant(self.numbers.integers(-60, 60, shape), np.int8)
        self.pending += f"{levels}f = DequantizeLinear({levels}, {self.constant(scale, np.float32)}) "
        return f"{levels}f"

    def axis(self, shape):
        return self.between(-len(shape), len(shape) - 1)

    def window(self):
        size = [self.between(1, 3), self.between(1, 3)] if self.pick([0, 1]) else [3, 3]
        pads, strides = [self.between(0, n - 1) for n in size * 2], [self.pick([1, 1, 2]) for _ in size]
        return size, f"kernel_shape={size}, pads={pads}, strides={strides}"

    def step_conv(self, x, shape):
        if len(shape) != 4:
            return None
        (size, window), groups = self.window(), self.pick([1, 1, shape[1]])
        outputs = self.pick([1, 5, 8, 16]) if groups == 1 else groups
        w = self.weights(outputs, shape[1] // groups, *size)
        return f"@ = Conv<{window}, group={groups}>({x}, {w}, {self.weights(outputs, scale=2.0**-4)})"

    def step_conv_transpose(self, x, shape):
        if len(shape) != 4:
            return None
        (size, window), groups = self.window(), self.pick([1, shape[1]])
        w, dilations = self.weights(shape[1], self.between(1, 3), *size), [self.pick([1, 1, 2, 3]) for _ in size]
        return f"@ = ConvTranspose<{window}, group={groups}, dilations={dilations}>({x}, {w})"

    def step_pool(self, x, shape):
        kind = "MaxPool" if self.quantized else self.pick(["MaxPool", "AveragePool"])
        fits = len(shape) == 4 and min(shape[2:]) >= 3
        return f"@ = {kind}<{self.window()[1]}, ceil_mode={self.between(0, 1)}>({x})" if fits else None

    def step_product(self, x, shape):
        n = self.pick([1, 3, 16, 21])
        if len(shape) == 2:
            return f"@ = Gemm<transB=1, alpha=0.5>({x}, {self.weights(n, shape[1])}, {self.weights(n, scale=2.0**-4)})"
        return f"@ = MatMul({x}, {self.weights(shape[-1], n)})"

    def step_function(self, x, shape):
        low, high = (self.constant(bound, np.float32) for bound in (-0.5, 1.5))
        exact = [f"Relu({x})", f"Clip({x}, {low}, {high})", f"LeakyRelu<alpha=0.25>({x})", f"Abs({x})", f"Neg({x})"]
        smooth = [f"{name}({x})" for name in ("Sigmoid", "Tanh", "HardSwish", "HardSigmoid", "Gelu", "Elu", "Softplus")]
        return f"@ = {self.pick(exact if self.quantized else exact + smooth)}"

    def step_arithmetic(self, x, shape):
        twins = [name for name, values in self.values.items() if values.shape == shape]
        spread = [self.pick([1, extent]) for extent in shape][self.between(0, len(shape)) :]
        operands = self.random.sample([x, self.pick(twins) if self.pick([0, 1]) else self.weights(*spread)], 2)
        return f"@ = {self.pick(['Add', 'Add', 'Sub', 'Mul', 'Max', 'Min'])}({', '.join(operands)})"

    def step_normalize(self, x, shape):
        """A large epsilon keeps the rounding errors of nearly equal values from being blown up."""
        if self.quantized or len(shape) < 2:
            return None
        each = [self.weights(shape[1]) for _ in range(3)]
        variance = self.constant(self.numbers.uniform(0.5, 2, shape[1]), np.float32)
        return self.pick(
            [
                f"@ = BatchNormalization({x}, {', '.join(each)}, {variance})",
                f"@ = InstanceNormalization<epsilon=0.1>({x}, {each[0]}, {each[1]})" if len(shape) > 2 else None,
                f"@ = LayerNormalization<epsilon=0.1>({x}, {self.weights(shape[-1])})",
                f"@ = {self.pick(['Softmax', 'LogSoftmax'])}<axis={self.axis(shape)}>({x})",
            ]
        )

    def step_reduce(self, x, shape):
        kind = self.pick(["Max", "Min", "Sum"] + ([] if self.quantized else ["Mean", "L2", "LogSumExp"]))
        axes = self.random.sample(range(len(shape)), self.between(1, min(len(shape), 2)))
        return f"@ = Reduce{kind}<keepdims={self.between(0, 1)}>({x}, {self.constant(axes)})"

    def step_rearrange(self, x, shape):
        order, axis = self.random.sample(range(len(shape)), len(shape)), self.axis(shape)
        return "@ = " + self.pick(
            [
                f"Transpose<perm={order}>({x})",
                f"Reshape({x}, {self.constant([shape[i] for i in order])})",
                f"Flatten<axis={axis}>({x})",
                f"Unsqueeze({x}, {self.constant([axis])})",
                f"Tile({x}, {self.constant([self.between(1, 2) for _ in shape])})",
                f"Concat<axis={axis}>({x}, {self.pick([n for n, v in self.values.items() if v.shape == shape])})",
            ]
        )

    def step_select(self, x, shape):
        axis = self.axis(shape)
        extent, step = shape[axis], self.pick([1, 1, 2, -1, -3])
        cut = [self.between(-extent, extent - 1), 99 * step, axis, step]
        indices = self.numbers.integers(-extent, extent, self.pick([(), (3,), (2, 2)]))
        pads = self.constant([self.between(0, min(2, extent - 1)) for _ in range(2)])
        return self.pick(
            [
                f"@ = Slice({x}, {', '.join(self.constant([n]) for n in cut)})",
                f"@ = Gather<axis={axis}>({x}, {self.constant(indices)})",
                f'@ = Pad<mode="{self.pick(["constant", "edge", "reflect"])}">({x}, {pads}, , {self.constant([axis])})',
                f"@, @i = TopK<axis={axis}>({x}, {self.constant([self.between(1, extent)])})",
            ]
        )

    def step_resize(self, x, shape):
        mode = "nearest" if self.quantized else self.pick(["nearest", "linear"])
        scales = self.constant([1, 1, self.pick([1, 2]), self.pick([0.5, 2, 4])], np.float32)
        return f'@ = Resize<mode="{mode}">({x}, , {scales})' if len(shape) == 4 and shape[3] > 1 else None

    def step_choose(self, x, shape):
        """By comparisons, of which rounding would decide some in a float model."""
        if not self.quantized:
            return None
        if self.pick([0, 1]):
            return f"@c = Less({x}, {self.weights(shape[-1])})  @ = Where(@c, {x}, {self.weights()})"
        axis = self.axis(shape)
        return f"@i = ArgMax<axis={axis}>({x})  @ = GatherElements<axis={axis}>({x}, @i)"

    def model(self, lines, inputs, outputs):
        text = f"() => ({', '.join(outputs)}) {{ {' '.join(lines)} }}"
        words = set(text.replace(",", " ").replace("(", " ").replace(")", " ").split())
        model = model_of(text, OPSET, **{name: values for name, values in self.constants.items() if name in words})
        model.graph.input.extend(helper.make_tensor_value_info(name, 1, x.shape) for name, x in inputs.items())
        return model

    def add(self, line):
        name = f"t{len(self.lines)}"
        line = line.replace("@", f"{name}r")
        (y,) = in_onnx_runtime(self.model([line], self.values, [f"{name}r"]), self.values).values()
        if not (0 < y.size <= MOST_ELEMENTS and y.ndim <= 5 and abs(y).max() < 50):
            return False
        if self.quantized:
            scale = self.constant(2.0 ** np.ceil(np.log2(max(abs(y).max(), 1) / 128)), np.float32)
            zero = self.constant(*self.pick([(self.between(-20, 20), np.int8), (self.between(100, 140), np.uint8)]))
            line += f" {name}q = QuantizeLinear({name}r, {scale}, {zero})"
            line += f" {name} = DequantizeLinear({name}q, {scale}, {zero})"
        else:
            line += f" {name} = Identity({name}r)"
        self.values |= in_onnx_runtime(self.model([line], self.values, [name]), self.values)
        self.lines.append(line)
        return True

    def grow(self, count):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        steps += [self.step_conv, self.step_conv, self.step_arithmetic, self.step_function]
        while len(self.lines) < count:
            names = [name for name, values in self.values.items() if values.ndim]
            x, self.pending = self.pick([names[-1]] * 2 * len(names) + names), ""
            step = self.pick(steps)
            too_small = (
                step in (self.step_conv, self.step_conv_transpose) and min(self.values[x].shape[2:], default=0) < 3
            )
            if not too_small and (line := step(x, self.values[x].shape)):
                self.add(self.pending + line)

    def finished(self):
        """Its outputs are the tensors that nothing else reads."""
        read = {name for node in self.model(self.lines, {}, ["x"]).graph.node for name in node.input}
        return self.model(self.lines, self.feeds, [name for name in self.values if name not in read])


def random_model(seed, count=10):
    """A model, its feeds, and whether its results are exact."""
    sketch = RandomModel(seed)
    sketch.grow(count)
    return sketch.finished(), sketch.feeds, sketch.quantized
