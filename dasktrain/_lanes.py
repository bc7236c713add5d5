"""Sixteen float32 values that a kernel handles as one.

On rows of a hundred numbers, the compiler's own vector loops spend most of their time in their
heads and tails. They also add in an order that depends on the processor. These operations round
in the same way everywhere, so an ``exact`` kernel that uses them gives the same bits on any worker.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from dasktrain._jit import exact_helper, prefetch

WIDTH = 16
_VECTOR = ir.VectorType(ir.FloatType(), WIDTH)
_WORD = ir.IntType(32)


class _Lanes(numba.types.Type):
    def __init__(self) -> None:
        super().__init__("dasktrain.lanes")


_LANES = _Lanes()


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


def padded(n_columns: int) -> int:
    """Return the least whole number of lanes that holds so many columns."""
    return -(-n_columns // WIDTH) * WIDTH


def empty_table(n_rows: int, n_columns: int) -> np.ndarray:
    """Return a float32 table that starts on a cache line, so that no load straddles two."""
    raw = np.empty(n_rows * n_columns + WIDTH, np.float32)
    start = -raw.ctypes.data % (4 * WIDTH) // 4
    return raw[start : start + n_rows * n_columns].reshape(n_rows, n_columns)


def copy_table(*blocks: np.ndarray) -> np.ndarray:
    """Return the blocks' rows, one block after another, in a new ``empty_table``."""
    return np.concatenate(blocks, out=empty_table(sum(map(len, blocks)), blocks[0].shape[1]))


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    table = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck:
        for reach in (0, WIDTH - 1):
            cgutils.do_boundscheck(
                context, builder, builder.add(offset, offset.type(reach)), table.nitems
            )
    vector = ir.VectorType(context.get_data_type(kind.dtype), WIDTH)
    return builder.bitcast(builder.gep(table.data, [offset]), vector.as_pointer())


def _pick(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_WORD, len(lanes))(lanes))


@intrinsic
def _load(_: Any, array: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature.args[0], *args), align=4)

    return _LANES(array, numba.int64), generate


@intrinsic
def _store(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature.args[0], *args[:2]), align=4)

    return numba.void(array, numba.int64, _LANES), generate


@intrinsic
def _load_integers(_: Any, array: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _address(context, builder, signature.args[0], *args)
        return builder.sitofp(builder.load(pointer, align=1), _VECTOR)

    return _LANES(array, numba.int64), generate


@intrinsic
def _store_integers(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _address(context, builder, signature.args[0], *args[:2])
        shape = ir.FunctionType(_VECTOR, [_VECTOR])
        rint = cgutils.get_or_insert_function(builder.module, shape, f"llvm.rint.v{WIDTH}f32")
        rounded = builder.fptosi(builder.call(rint, [args[2]]), pointer.type.pointee)
        builder.store(rounded, pointer, align=1)

    return numba.void(array, numba.int64, _LANES), generate


@intrinsic
def _add_shifted(_: Any, target: Any, offset: Any, source: Any, start: Any, shift: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _address(context, builder, signature.args[0], *args[:2])
        terms = builder.load(_address(context, builder, signature.args[2], *args[2:4]), align=1)
        vector = pointer.type.pointee
        shifts = builder.insert_element(vector(ir.Undefined), args[4], _WORD(0))
        terms = builder.shl(
            builder.sext(terms, vector), _pick(builder, shifts, shifts, [0] * WIDTH)
        )
        builder.store(builder.add(builder.load(pointer, align=1), terms), pointer, align=1)

    return numba.void(target, numba.int64, source, numba.int64, numba.int32), generate


@intrinsic
def _spread(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(_VECTOR(ir.Undefined), args[0], _WORD(0))
        return _pick(builder, first, first, [0] * WIDTH)

    return _LANES(numba.float32), generate


@intrinsic
def _fused(_: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        shape = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        name = f"llvm.fma.v{WIDTH}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, shape, name), args)

    return _LANES(_LANES, _LANES, _LANES), generate


@intrinsic
def _totals(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def fold(first: Any, second: Any, run: int, n_lanes: int) -> Any:
            """Add each run of lanes to the next, along two vectors that lie end to end."""
            low = [i for i in range(2 * n_lanes) if i // run % 2 == 0]
            halves = (_pick(builder, first, second, [i + by for i in low]) for by in (0, run))
            return builder.fadd(*halves)

        a, b, c, d = args
        sums = fold(fold(a, b, 8, WIDTH), fold(c, d, 8, WIDTH), 4, WIDTH)
        sums = fold(sums, sums, 2, WIDTH // 2)
        sums = fold(sums, sums, 1, WIDTH // 4)
        values = [builder.extract_element(sums, _WORD(i)) for i in range(4)]
        return context.make_tuple(builder, signature.return_type, values)

    return numba.types.UniTuple(numba.float32, 4)(_LANES, _LANES, _LANES, _LANES), generate


def _define(operation: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return _LANES(_LANES, _LANES), lambda _, builder, __, args: getattr(builder, instruction)(
            *args
        )

    @overload(operation, strict=False)
    def on_lanes(a: Any, b: Any) -> Any:
        return (lambda a, b: apply(a, b)) if a == b == _LANES else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")

#: ``load(table, offset)`` reads lanes from a contiguous array, counting along its rows.
load: Callable[[np.ndarray, Any], Any] = _load
#: ``store(table, offset, lanes)`` writes them.
store: Callable[[np.ndarray, Any, Any], None] = _store
#: ``load_integers(table, offset)`` converts them from a table of signed integers.
load_integers: Callable[[np.ndarray, Any], Any] = _load_integers
#: ``store_integers(table, offset, lanes)`` rounds them to integers, which must be in range.
store_integers: Callable[[np.ndarray, Any, Any], None] = _store_integers
#: ``add_shifted(target, offset, source, start, shift)`` adds integers ``<< shift`` to int32 ones.
add_shifted: Callable[[np.ndarray, Any, np.ndarray, Any, Any], None] = _add_shifted
#: ``spread(value)`` has the value in every lane.
spread: Callable[[Any], Any] = _spread
#: ``fused(a, b, c)`` is ``a * b + c``, rounded once.
fused: Callable[[Any, Any, Any], Any] = _fused
#: ``totals(a, b, c, d)`` is the sum of the lanes of each. Four cost little more than one.
totals: Callable[[Any, Any, Any, Any], tuple[Any, Any, Any, Any]] = _totals


@exact_helper
def add_to(table: np.ndarray, offset: Any, lanes: Any) -> None:
    store(table, offset, load(table, offset) + lanes)


@exact_helper
def dots(left: np.ndarray, xs: Any, right: np.ndarray, ys: Any) -> Any:
    """Return the products of four pairs of rows, which start at these offsets in two tables."""
    a = b = c = d = spread(0)
    for j in range(0, left.shape[1], WIDTH):
        a = fused(load(left, xs[0] + j), load(right, ys[0] + j), a)
        b = fused(load(left, xs[1] + j), load(right, ys[1] + j), b)
        c = fused(load(left, xs[2] + j), load(right, ys[2] + j), c)
        d = fused(load(left, xs[3] + j), load(right, ys[3] + j), d)
    return totals(a, b, c, d)


@exact_helper
def prefetch_row(table: np.ndarray, row: Any) -> None:
    for column in range(0, table.shape[1], WIDTH):
        prefetch(table, row * table.shape[1] + column)
