"""Seeded random ONNX models with an open batch, height and width, and the shape arithmetic that exporters write."""

import numpy as np
from onnx import helper
from support.open_axes import Opened
from support.random_onnx import RandomModel

from opkiln.codegen.importers import read_model
from opkiln.codegen.importers.request import SizeRequest
from opkiln.errors import UnsupportedModel


class RandomOpenModel(RandomModel):
    """A node is dropped again if it needs a dimension pinned."""

    def __init__(self, seed):
        self.request = None
        super().__init__(seed)
        batch, channels, height, width = self.feeds["x"].shape
        self.stated = ("batch", channels, "height", "width")
        dims = {"batch": (1, batch + 1), "height": (1, height + 7), "width": (1, width + self.pick([5, 30]))}
        self.request = SizeRequest({"x": self.stated}, dims)

    def sized(self, x, axis):
        """Nodes that make `@n`, a vector that holds one extent."""
        return f"@s = Shape({x})  @n = Gather(@s, {self.constant([axis])}) "

    def step_computed_reshape(self, x, shape):
        order = self.random.sample(range(len(shape)), len(shape))[: self.between(1, min(len(shape), 3))]
        wanted = f"@k = Gather(@s, {self.constant(order)})  @w = Concat<axis=0>(@k, {self.constant([-1])})"
        return f"@s = Shape({x})  {wanted}  @ = Reshape({x}, @w)"

    def step_computed_slice(self, x, shape):
        axis, step = self.axis(shape), self.pick([1, 1, 2, -1])
        share = self.constant(0.75, np.float32)
        half = self.pick(
            [
                f"@h = Div(@n, {self.constant([2])})",
                f"@f = Cast<to=1>(@n)  @g = Mul(@f, {share})  @c = Ceil(@g)  @h = Cast<to=7>(@c)",
                f"@d = Sub({self.constant([2])}, @n)  @h = Min(@d, {self.constant([-1])})",
            ]
        )
        ends = self.pick([f"@h, {self.constant([99 * step])}", f"{self.constant([-99 * step])}, @h"])
        return f"{self.sized(x, axis)} {half}  @ = Slice({x}, {ends}, {self.constant([axis])}, {self.constant([step])})"

    def step_positions(self, x, shape):
        zero, one, three = map(self.constant, (0, 1, 3))
        counted = f"{self.sized(x, -1)} @m = Squeeze(@n)  @p = Range({zero}, @m, {one})"
        return self.pick(
            [
                f"{counted}  @i = Mod(@p, {self.constant(9)})  @e = Gather({self.weights(9)}, @i)  @ = Add({x}, @e)",
                f"{counted}  @l = Less(@p, {three})  @e = Expand(@l, @s)  @ = Where(@e, {x}, {self.weights()})",
                f"@ = Trilu<upper={self.between(0, 1)}>({x})" if len(shape) > 1 else None,
                f"@ = CumSum<exclusive={self.between(0, 1)}>({x}, {self.constant(self.axis(shape))})",
            ]
        )

    def step_attend(self, x, shape):
        if len(shape) < 2 or self.quantized:
            return None
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        return f"@t = Transpose<perm={order}>({x})  @p = MatMul({x}, @t)  @w = Softmax(@p)  @ = MatMul(@w, {x})"

    def step_same_window(self, x, shape):
        if len(shape) != 4:
            return None
        size, strides = [self.between(2, 3), 3], [self.between(1, 2), 2]
        window = f'kernel_shape={size}, strides={strides}, auto_pad="{self.pick(["SAME_UPPER", "SAME_LOWER"])}"'
        groups = self.pick([1, shape[1]])
        convolution = f"Conv<{window}, group={groups}>({x}, {self.weights(shape[1], shape[1] // groups, *size)})"
        return "@ = " + self.pick([convolution, f"{'Max' if self.quantized else 'Average'}Pool<{window}>({x})"])

    def step_down_and_up(self, x, shape):
        """As in a U-Net, which takes even sides only unless it resizes to the shape that it has saved."""
        if len(shape) != 4 or min(shape[2:]) < 2:
            return None
        mode = "nearest" if self.quantized else self.pick(["nearest", "linear"])
        by_scales = f", , {self.constant([1, 1, 2, 2], np.float32)}"
        target = by_scales if shape[2] % 2 == shape[3] % 2 == 0 else ", , , @s"
        down = f"@s = Shape({x})  @d = MaxPool<kernel_shape=[2,2], strides=[2,2]>({x})"
        return f'{down}  @u = Resize<mode="{mode}", nearest_mode="floor">(@d{target})  @ = Add({x}, @u)'

    def add(self, line):
        values = dict(self.values)
        if not super().add(line):
            return False
        try:
            if self.request:
                read_model(self.finished(), self.request, lambda _: None)
        except UnsupportedModel as error:
            assert any(name in str(error) for name in self.request.dims), error
            self.values = values
            self.lines.pop()
            return False
        return True


def random_open_model(seed, count=8):
    """And whether its results are exact."""
    sketch = RandomOpenModel(seed)
    sketch.grow(count)
    model = sketch.finished()
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", 1, sketch.stated))
    return Opened(
        model, sketch.feeds, sketch.request, read_model(model, sketch.request, lambda _: None)
    ), sketch.quantized
