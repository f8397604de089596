import numpy as np
import pytest
from support.lowered import assert_right_on_any_threads, host_with, lowered

from opkiln.codegen.graph import Graph, Quant, Tensor
from opkiln.codegen.ops.products import MatMul
from opkiln.targets.machines import X86_AVX2


@pytest.mark.parametrize(("depth", "parts"), [(258, 1), (259, 2)])
def test_products_of_two_quantized_activations_are_exact_in_floats(depth, parts):
    """259 of the largest products have an odd sum above 2^24, which float32 cannot hold."""
    x, w = (
        Tensor(name, shape, "uint8", Quant.of(1, 0)) for name, shape in (("x", (2, 3, depth)), ("w", (2, depth, 9)))
    )
    graph = Graph([x, w])
    graph.outputs = {"y": graph.add(MatMul(), x, w, like=Tensor("y", (), "int32"))}
    feeds = {t.name: np.random.default_rng(0).integers(0, 256, t.shape, np.uint8) for t in (x, w)}
    feeds["x"][0] = feeds["w"][0] = 255
    kernels = [call.kernel for call in lowered(graph, X86_AVX2).calls if call.kernel.family.name == "product"]
    assert [kernel.workload.problem.x.dtype for kernel in kernels] == ["float32"] * parts
    assert_right_on_any_threads(graph, feeds, host_with())
