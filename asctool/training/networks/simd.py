"""SIMD intrinsics for numba kernels. Equivalent loops are several times slower, and spill values from registers.

A vector is `LANES` floats, and a row is three vectors. An offset is a flat index into a contiguous array, and is not
bounds-checked.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic, models, register_model

LANES = 16
ROW_SIZE = 3 * LANES

_FLOAT32_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INT32_VECTOR = ir.VectorType(ir.IntType(32), LANES)
_INT16_VECTOR = ir.VectorType(ir.IntType(16), LANES)
_LLVM_ROW = ir.ArrayType(_FLOAT32_VECTOR, 3)  # LLVM would split up a single vector of 48 floats


class _RowType(numba.types.Type):  # type: ignore[misc]
    """The numba type of a row."""


_NUMBA_ROW = _RowType("Row")


@register_model(_RowType)
class _RowModel(models.PrimitiveModel):  # type: ignore[misc]
    """The data model that maps `_RowType` to `_LLVM_ROW`."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _LLVM_ROW)


def _get_pointer(
    context: Any, builder: ir.IRBuilder, pointee: ir.Type, array_type: Any, array: Any, offset: Any
) -> ir.Value:
    """Emit a pointer to `array[offset]`, cast to point to the type `pointee`."""
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), pointee.as_pointer())


@intrinsic  # type: ignore[untyped-decorator]
def load_row(_: Any, array: Any, offset: Any) -> Any:
    """Load the row that starts at `offset` in the float32 `array`."""

    def emit_code(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> ir.Value:
        return builder.load(_get_pointer(context, builder, _LLVM_ROW, array, *arguments[:2]), align=4)

    return _NUMBA_ROW(array, numba.intp), emit_code


@intrinsic  # type: ignore[untyped-decorator]
def store_row(_: Any, array: Any, offset: Any, row: Any) -> Any:
    """Store `row` at `offset` in the float32 `array`."""

    def emit_code(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> None:
        builder.store(arguments[2], _get_pointer(context, builder, _LLVM_ROW, array, *arguments[:2]), align=4)

    return numba.void(array, numba.intp, _NUMBA_ROW), emit_code


@intrinsic  # type: ignore[untyped-decorator]
def add_scaled(_: Any, accumulator: Any, factor: Any, row: Any) -> Any:
    """Return the row `accumulator + factor * row` for a scalar `factor`."""

    def emit_code(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> ir.Value:
        result, scalar, vectors = arguments
        first_lane = builder.insert_element(_FLOAT32_VECTOR(None), scalar, ir.IntType(32)(0))
        broadcast = builder.shuffle_vector(first_lane, first_lane, _INT32_VECTOR([0] * LANES))
        for index in range(3):
            product = builder.fmul(broadcast, builder.extract_value(vectors, index), flags=["contract"])
            total = builder.fadd(builder.extract_value(result, index), product, flags=["contract"])
            result = builder.insert_value(result, total, index)
        return result

    return _NUMBA_ROW(_NUMBA_ROW, numba.float32, _NUMBA_ROW), emit_code


@intrinsic  # type: ignore[untyped-decorator]
def copy_vector(_: Any, source: Any, source_offset: Any, target: Any, target_offset: Any) -> Any:
    """Copy one vector, converting its type. An int16 array represents bfloat16, the upper 16 bits of a float32."""

    def emit_code(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> None:
        source_type, target_type = (
            _INT16_VECTOR if array.dtype == numba.int16 else _INT32_VECTOR for array in (source, target)
        )
        bits = builder.load(_get_pointer(context, builder, source_type, source, *arguments[:2]), align=2)
        if source_type is _INT16_VECTOR:
            bits = builder.shl(builder.zext(bits, _INT32_VECTOR), _INT32_VECTOR([16] * LANES))
        if target_type is _INT16_VECTOR:
            rounded = builder.add(bits, _INT32_VECTOR([0x8000] * LANES))
            bits = builder.trunc(builder.lshr(rounded, _INT32_VECTOR([16] * LANES)), _INT16_VECTOR)
        builder.store(bits, _get_pointer(context, builder, target_type, target, *arguments[2:]), align=2)

    return numba.void(source, numba.intp, target, numba.intp), emit_code
