"""Sums, products, minima and maxima in tensor expressions."""

from collections.abc import Callable

from tvm import te, tirx

from opkiln.schedules.problems import Combiner, Expr, identity


def reducer(combiner: Combiner) -> Callable[..., Expr]:
    return te.comm_reducer(
        lambda a, b: combine(combiner, a, b), lambda dtype: tirx.const(identity(combiner, str(dtype)), dtype), combiner
    )


def combine(combiner: Combiner, a: Expr, b: Expr) -> Expr:
    return {"sum": tirx.Add, "prod": tirx.Mul, "max": tirx.Max, "min": tirx.Min}[combiner](a, b)
