"""The core operators with their keywords, as `opkiln.ops`, `opkiln.Graph` and operator lists share them."""

from opkiln.codegen.importers.core.add import ScaledAdd
from opkiln.codegen.importers.core.base import Operator
from opkiln.codegen.importers.core.clamp import Clamp
from opkiln.codegen.importers.core.hardswish import HardSwish
from opkiln.codegen.importers.core.lists import read_list
from opkiln.codegen.importers.core.pooling import GlobalAveragePool
from opkiln.codegen.importers.core.quantized_add import QuantizedAdd
from opkiln.codegen.importers.core.split import Split

__all__ = ["Clamp", "GlobalAveragePool", "HardSwish", "Operator", "QuantizedAdd", "ScaledAdd", "Split", "read_list"]
