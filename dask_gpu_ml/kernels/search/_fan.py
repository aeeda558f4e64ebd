"""Vector code for one node of a tree: a query's distance to each of its children, and the next nearest of them.

A child's *mark* is the bits of that distance (squared, for Euclidean), the lowest of which give way to its lane.
Marks order as integers, and no two of a node are equal.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ._intrinsics import I32, I64, call, larger, pick
from ._metric import CHEBYSHEV, EUCLIDEAN, MANHATTAN

FAN = 32  # children of a node, at most
NO_MARK = (1 << 63) - 1
_DOUBLES, _MARKS = ir.VectorType(ir.DoubleType(), FAN), ir.VectorType(I64, FAN)


def _splat(b: Any, value: Any) -> Any:
    return pick(b, b.insert_element(ir.VectorType(value.type, FAN)(None), value, I32(0)), [0] * FAN)


def _load(b: Any, address: Any, kind: Any) -> Any:
    return b.load(b.inttoptr(address, kind.as_pointer()), align=8)


def _marker(boxes: bool) -> Any:
    """``mark(norm, q, d, first, stride, count, marks)``: addresses, but for the metric's kind, d and the count.

    Each column's values start ``stride`` bytes after the last's. Boxes have d lower bounds, and then d upper ones.
    """

    def build(context: Any, b: Any, _: Any, args: Any) -> None:
        norm, query, d, first, stride, count, marks = args
        zero, lanes = _DOUBLES([0.0] * FAN), _MARKS(list(range(FAN)))
        total = cgutils.alloca_once_value(b, zero)

        def column(j: Any) -> Any:
            return _load(b, b.add(first, b.mul(j, stride)), _DOUBLES)

        def gap(j: Any) -> Any:
            q = _splat(b, _load(b, b.add(query, b.mul(j, I64(8))), ir.DoubleType()))
            if boxes:
                return larger(b, larger(b, b.fsub(column(j), q), b.fsub(q, column(b.add(j, d)))), zero)
            return call(b, f"llvm.fabs.v{FAN}f64", _DOUBLES, b.fsub(column(j), q))

        steps = {
            EUCLIDEAN: lambda total, gap: call(b, f"llvm.fmuladd.v{FAN}f64", _DOUBLES, gap, gap, total),
            MANHATTAN: b.fadd,
            CHEBYSHEV: lambda total, gap: larger(b, gap, total),
        }
        for kind, step in steps.items():
            with b.if_then(b.icmp_signed("==", norm, I64(kind))), cgutils.for_range(b, d) as loop:
                b.store(step(b.load(total), gap(loop.index)), total)
        found = b.or_(b.and_(b.bitcast(b.load(total), _MARKS), _MARKS([NO_MARK & -FAN] * FAN)), lanes)
        found = b.select(b.icmp_signed("<", lanes, _splat(b, count)), found, _MARKS([NO_MARK] * FAN))
        b.store(found, b.inttoptr(marks, _MARKS.as_pointer()), align=8)

    def mark(_: Any, norm: Any, q: Any, d: Any, first: Any, stride: Any, count: Any, marks: Any) -> Any:
        return types.void(*[types.intp] * 7), build

    return intrinsic(mark)


mark_boxes, mark_points = _marker(True), _marker(False)


@intrinsic
def next_mark(_: Any, marks: Any, floor: Any) -> Any:
    """The least of the marks at this address that is ``floor`` or more, or `NO_MARK`."""

    def build(context: Any, b: Any, _: Any, args: Any) -> Any:
        above = b.sub(_load(b, args[0], _MARKS), _splat(b, args[1]))  # those below wrap round
        least = b.add(call(b, f"llvm.vector.reduce.umin.v{FAN}i64", I64, above), args[1])
        return b.select(b.icmp_signed("<", least, args[1]), I64(NO_MARK), least)

    return types.intp(types.intp, types.intp), build
