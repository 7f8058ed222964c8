"""Two inner loops in LLVM's portable vectors, which no compiler finds by itself.

They take arrays of bytes whose rows are contiguous, and check their bounds when Numba checks its own.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils

from wdsmodule.transforms.kernels.compiling import intrinsic
from wdsmodule.transforms.kernels.sizes import LANES

BLOCK = 16  # the side of the square that `transpose_block` takes
WEIGHT_BITS = 22

_BYTE, _INT32 = ir.IntType(8), ir.IntType(32)


class _Rows:
    """Emits the loads and stores of an array of two axes."""

    def __init__(self, context: Any, builder: Any, array_type: Any, value: Any) -> None:
        self._context, self._builder = context, builder
        array = context.make_array(array_type)(context, builder, value)
        self._data = array.data
        self._shape = cgutils.unpack_tuple(builder, array.shape)
        self._row_bytes = cgutils.unpack_tuple(builder, array.strides)[0]

    def _pointer(self, row: Any, column: Any, count: int) -> Any:
        builder = self._builder
        if self._context.enable_boundscheck:
            for index, axis in ((row, 0), (column, 1), (builder.add(column, column.type(count - 1)), 1)):
                cgutils.do_boundscheck(self._context, builder, index, self._shape[axis], axis)
        offset = builder.add(builder.mul(row, self._row_bytes), column)
        return builder.bitcast(builder.gep(self._data, [offset]), ir.VectorType(_BYTE, count).as_pointer())

    def load(self, row: Any, column: Any, count: int) -> Any:
        return self._builder.load(self._pointer(row, column, count), align=1)

    def store(self, row: Any, column: Any, vector: Any) -> None:
        self._builder.store(vector, self._pointer(row, column, vector.type.count), align=1)


def _constants(values: list[int]) -> Any:
    return ir.Constant(ir.VectorType(_INT32, len(values)), values)


def _in_all_lanes(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_constants([0] * LANES), value, _INT32(0))
    return builder.shuffle_vector(first, first, _constants([0] * LANES))


@intrinsic
def filter_lanes(typing: Any, source: Any, first_row: Any, weights: Any, target: Any, row: Any, column: Any) -> Any:
    """Add up a row of `source` for each weight, from `first_row` on, and store the rounded bytes in `row`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source_rows, target_rows = (_Rows(context, builder, signature.args[n], arguments[n]) for n in (0, 3))
        taps = context.make_array(weights)(context, builder, arguments[2])
        _, first_row, _, _, row, column = arguments
        zero, white, half, bits = (_constants([n] * LANES) for n in (0, 255, 1 << (WEIGHT_BITS - 1), WEIGHT_BITS))
        sums = cgutils.alloca_once_value(builder, half)
        with cgutils.for_range(builder, taps.nitems) as tap:
            values = builder.zext(source_rows.load(builder.add(first_row, tap.index), column, LANES), zero.type)
            weight = _in_all_lanes(builder, builder.load(builder.gep(taps.data, [tap.index])))
            builder.store(builder.add(builder.load(sums), builder.mul(values, weight)), sums)
        levels = builder.ashr(builder.load(sums), bits)
        levels = builder.select(builder.icmp_signed("<", levels, zero), zero, levels)
        levels = builder.select(builder.icmp_signed(">", levels, white), white, levels)
        target_rows.store(row, column, builder.trunc(levels, ir.VectorType(_BYTE, LANES)))

    return numba.void(source, numba.intp, weights, target, numba.intp, numba.intp), emit


@intrinsic
def transpose_block(typing: Any, source: Any, target: Any, top: Any, left: Any) -> Any:
    """Copy the square at `top` and `left` of `source`, transposed, to `left` and `top` of `target`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source_rows, target_rows = (_Rows(context, builder, signature.args[n], arguments[n]) for n in (0, 1))
        _, _, top, left = arguments
        rows = [source_rows.load(builder.add(top, top.type(row)), left, BLOCK) for row in range(BLOCK)]
        riffle = [place + other for place in range(BLOCK) for other in (0, BLOCK)]
        halves = _constants(riffle[:BLOCK]), _constants(riffle[BLOCK:])
        for _ in range(4):  # four perfect shuffles of 256 bytes swap the four bits of the row with those of the column
            pairs = zip(rows[: BLOCK // 2], rows[BLOCK // 2 :], strict=True)
            rows = [builder.shuffle_vector(upper, lower, half) for upper, lower in pairs for half in halves]
        for row, vector in enumerate(rows):
            target_rows.store(builder.add(left, left.type(row)), top, vector)

    return numba.void(source, target, numba.intp, numba.intp), emit
