"""The few things that Numba cannot say in Python: raw pointers, prefetching, and sums in fixed lanes."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
SUM_LANES = 8
_SUMS = ir.VectorType(ir.DoubleType(), SUM_LANES)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def pick(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(lanes))


@intrinsic
def pointer(_: Any, address: Any, item: Any) -> Any:
    """``address`` as a pointer to ``item``. Indexing it skips the wrap-around test that stops vectorising."""
    result = types.CPointer(item.dtype)
    return result(types.intp, item), lambda c, builder, _, args: builder.inttoptr(args[0], c.get_value_type(result))


def _prefetch(builder: Any, address: Any) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.inttoptr(address, I8.as_pointer()), I32(0), I32(3), I32(1))


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    return types.void(types.intp), lambda context, builder, _, args: _prefetch(builder, args[0])


@intrinsic
def lowest_bit(_: Any, mask: Any) -> Any:
    return types.intp(types.uint64), lambda c, builder, _, args: builder.cttz(args[0], ir.IntType(1)(1))


def _gap(builder: Any, x: Any, y: Any) -> Any:
    return call(builder, f"llvm.fabs.v{SUM_LANES}f64", _SUMS, builder.fsub(x, y))


def _squared_gap(builder: Any, x: Any, y: Any) -> Any:
    gap = builder.fsub(x, y)
    return builder.fmul(gap, gap)


def larger(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


def _fold(term: Callable[..., Any], add: Callable[..., Any] = ir.IRBuilder.fadd) -> Any:
    """``fold(x, y, n)`` over two pointers to floats, in float64 and in the one order that defines every key.

    Column j is added to lane j % 8, in column order. The lanes are then halved: i + 4 onto i, i + 2, i + 1.
    A fourth argument is the address of another row like x, which meanwhile arrives from memory.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows, n, ahead = args[:2], args[2], args[3] if signature.args[3] == types.intp else None
        total = cgutils.alloca_once_value(builder, _SUMS([0.0] * SUM_LANES))

        def accumulate(vectors: list[Any]) -> None:
            wide = [vector if vector.type == _SUMS else builder.fpext(vector, _SUMS) for vector in vectors]
            builder.store(add(builder, builder.load(total), term(builder, *wide)), total)

        def whole(row: Any, step: Any) -> Any:
            vectors = builder.bitcast(row, ir.VectorType(row.type.pointee, SUM_LANES).as_pointer())
            return builder.load(builder.gep(vectors, [step]), align=1)

        def padded(row: Any, start: Any) -> Any:
            vector = ir.VectorType(row.type.pointee, SUM_LANES)([0.0] * SUM_LANES)
            for lane in range(SUM_LANES - 1):
                inside = builder.icmp_signed("<", builder.add(start, I64(lane)), n)
                item = builder.load(builder.gep(row, [builder.select(inside, builder.add(start, I64(lane)), start)]))
                vector = builder.insert_element(vector, builder.select(inside, item, item.type(0.0)), I32(lane))
            return vector

        steps = builder.udiv(n, I64(SUM_LANES))
        with cgutils.for_range(builder, steps) as loop:
            accumulate([whole(row, loop.index) for row in rows])
            if ahead is not None:
                step_bytes = SUM_LANES * signature.args[0].dtype.bitwidth // 8
                _prefetch(builder, builder.add(ahead, builder.mul(loop.index, I64(step_bytes))))
        start = builder.mul(steps, I64(SUM_LANES))
        with builder.if_then(builder.icmp_signed("<", start, n)):
            accumulate([padded(row, start) for row in rows])
        lanes = builder.load(total)
        for half in (4, 2, 1):
            lanes = add(builder, lanes, pick(builder, lanes, [(lane + half) % SUM_LANES for lane in range(SUM_LANES)]))
        return builder.extract_element(lanes, I32(0))

    def fold(_: Any, x: Any, y: Any, n: Any, ahead: Any = None) -> Any:
        return types.float64(x, y, types.intp, ahead or types.Omitted(None)), build

    return intrinsic(fold)


sum_squared_gaps = _fold(_squared_gap)
sum_products = _fold(ir.IRBuilder.fmul)
sum_gaps = _fold(_gap)
max_gap = _fold(_gap, larger)
