"""The core operators with their keywords, as `opkiln.ops`, `opkiln.Graph` and operator lists share them."""

from opkiln.codegen.operators.base import Operator
from opkiln.codegen.operators.lists import read_list

__all__ = ["Operator", "read_list"]
