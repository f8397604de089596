"""The core operators with their keywords, as `opkiln.ops`, `opkiln.Graph` and operator lists share them."""

from opkiln.codegen.operators.add import Add
from opkiln.codegen.operators.base import Operator
from opkiln.codegen.operators.clamp import Clamp
from opkiln.codegen.operators.hardswish import HardSwish
from opkiln.codegen.operators.lists import read_list
from opkiln.codegen.operators.pooling import GlobalAveragePool
from opkiln.codegen.operators.quantized_add import QuantizedAdd
from opkiln.codegen.operators.split import Split

__all__ = ["Add", "Clamp", "GlobalAveragePool", "HardSwish", "Operator", "QuantizedAdd", "Split", "read_list"]
