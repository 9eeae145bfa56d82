"""Vector instructions that the compiler does not find by itself. Nothing here checks an address."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

RUN_PIXELS = 16
_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))


@intrinsic
def prefetch(_typing: Any, address: types.Type) -> Any:
    """Ask for memory that will be read soon. It cannot fault, whatever the address."""

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        pointer = _I8.as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, _I32, _I32, _I32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), _I32(0), _I32(2), _I32(1)])

    return types.void(address), emit


@intrinsic
def blend_with_next(
    _typing: Any, source: types.Type, offsets: types.Type, weights: types.Type, out: types.Type
) -> Any:
    """Blend `RUN_PIXELS` scattered RGB pixels, each with the one after it in memory.

    All four are addresses: of bytes, of a uint32 offset into them for each pixel, of the next
    pixel's uint16 weight in 256 for each byte, and of the result. It reads 8 bytes at each.
    """

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        source, offsets, weights, out = arguments
        lanes = 3 * RUN_PIXELS
        wide, narrow = ir.VectorType(_I16, lanes), ir.VectorType(_I8, lanes)

        def load(kind: ir.Type, address: ir.Value) -> ir.Value:
            return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1, typ=kind)

        pairs = ir.VectorType(_I64, RUN_PIXELS)(None)
        for pixel in range(RUN_PIXELS):
            offset = builder.zext(load(_I32, builder.add(offsets, _I64(4 * pixel))), _I64)
            pair = load(_I64, builder.add(source, offset))
            pairs = builder.insert_element(pairs, pair, _I32(pixel))
        pairs = builder.bitcast(pairs, ir.VectorType(_I8, 8 * RUN_PIXELS))

        def channels(first: int) -> ir.Value:
            order = ir.VectorType(_I32, lanes)([k // 3 * 8 + k % 3 + first for k in range(lanes)])
            return builder.zext(builder.shuffle_vector(pairs, pairs, order), wide)

        share = load(wide, weights)
        rest = builder.sub(wide([256] * lanes), share)
        mixed = builder.add(builder.mul(channels(0), rest), builder.mul(channels(3), share))
        rounded = builder.lshr(builder.add(mixed, wide([128] * lanes)), wide([8] * lanes))
        builder.store(builder.trunc(rounded, narrow), builder.inttoptr(out, narrow.as_pointer()), 1)

    return types.void(source, offsets, weights, out), emit
