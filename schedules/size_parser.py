"""Reads sizes back from the text of a manifest."""

import ast
import operator
from functools import lru_cache

from opkiln.schedules.sizes import DIMENSION_NAME, NeedsFixedSize, Size, dimension, maximum

_OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv}


@lru_cache(maxsize=2**12)
def parsed(text: str | int, dims: tuple[str, ...] = ()) -> Size:
    """A size as `spelled` writes it. Other text raises `ValueError`."""

    def value(node: ast.expr) -> Size:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return dimension(name[1:])
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, operation, right) if type(operation) in _OPERATIONS:
                return _OPERATIONS[type(operation)](value(left), value(right))
            case ast.Call(ast.Name("_max"), [first, second], []):
                return maximum(value(first), value(second))
        raise ValueError(f"{text!r} is no size")

    if text in dims:
        return dimension(str(text))
    try:  # the underscores keep a dimension from being one of Python's keywords
        return value(ast.parse(DIMENSION_NAME.sub(r"_\g<0>", str(text)), mode="eval").body)
    except (SyntaxError, RecursionError, ZeroDivisionError, NeedsFixedSize):
        raise ValueError(f"{text!r} is no size") from None
