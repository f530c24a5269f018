"""SIMD vectors for Numba: a short row of an array as one value, with arithmetic on all its lanes at once.

LLVM maps them to whatever registers the processor has. Numba would vectorise such short loops by itself, but each would
pay for a test that its arrays do not overlap, and its results would pass through memory.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

CODE_LANES, FLOAT_LANES = 64, 16
"""The lanes of a vector of integers, and of one of doubles."""
TILE = 8
"""The rows, and the lines, that `add_tile` adds to at once."""
WORD = 64
"""The rows whose flags make one integer."""


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.lanes = dtype, FLOAT_LANES if isinstance(dtype, types.Float) else CODE_LANES
        super().__init__(f"Vector({dtype})")


class Flags(types.Type):
    """The result of comparing two vectors."""

    def __init__(self, lanes: int) -> None:
        self.dtype, self.lanes = types.boolean, lanes
        super().__init__(f"Flags({lanes})")


@register_model(Vector)
@register_model(Flags)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.lanes))


def _address(context: Any, builder: Any, kind: Any, array: Any, row: Any) -> Any:
    vector = context.get_value_type(Vector(kind.dtype))
    data = context.make_array(kind)(context, builder, array).data
    return builder.gep(builder.bitcast(data, vector.as_pointer()), [row])


@intrinsic
def load(_: Any, array: Any, row: Any) -> Any:
    """A row of a contiguous array whose rows are each one vector."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, array, *arguments), align=1)

    return Vector(array.dtype)(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, row: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, array, *arguments[:2]), align=1)

    return types.void(array, types.intp, Vector(array.dtype)), generate


def _repeat(builder: Any, number: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(number.type, lanes)(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), lanes)(None))


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """The number in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _repeat(builder, arguments[0], signature.return_type.lanes)

    return Vector(number)(number), generate


@intrinsic
def greater(_: Any, first: Any, second: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        compare = builder.fcmp_ordered if isinstance(first.dtype, types.Float) else builder.icmp_unsigned
        return compare(">", *arguments)

    return Flags(first.lanes)(first, first), generate


@intrinsic
def where(_: Any, flags: Any, first: Any, second: Any) -> Any:
    return first(flags, first, first), lambda context, builder, signature, arguments: builder.select(*arguments)


@intrinsic
def as_bits(_: Any, flags: Any) -> Any:
    """64 flags as an integer, with the first lane in the lowest bit."""
    return types.int64(flags), lambda context, builder, signature, given: builder.bitcast(given[0], ir.IntType(64))


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """The position of the lowest bit that is set, or the word's width if none is."""
    return word(word), lambda context, builder, signature, given: builder.cttz(given[0], ir.IntType(1)(0))


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    return word(word), lambda context, builder, signature, given: builder.ctpop(given[0])


@intrinsic
def dot(_: Any, first: Any, second: Any) -> Any:
    """The sum of the lanes' products, always added in the same order."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = builder.fmul(*arguments)
        while (half := vector.type.count // 2) > 0:
            orders = (ir.VectorType(ir.IntType(32), half)([*range(start, start + half)]) for start in (0, half))
            vector = builder.fadd(*(builder.shuffle_vector(vector, vector, order) for order in orders))
        return builder.extract_element(vector, ir.IntType(32)(0))

    return first.dtype(first, first), generate


@intrinsic
def prefetch(_: Any, array: Any, place: Any) -> Any:
    """Start to bring array[place] into the second-level cache. A place beyond the end does no harm."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        address = builder.gep(context.make_array(array)(context, builder, given[0]).data, [given[1]])
        # The settings are: to be read, with moderate locality, and data.
        arguments = [builder.bitcast(address, cgutils.voidptr_t), *map(cgutils.int32_t, (0, 2, 1))]
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), arguments)

    return types.void(array, types.intp), generate


@intrinsic
def add_tile(_: Any, table: Any, stride: Any, keys: Any, row: Any, targets: Any, out: Any) -> Any:
    """out.flat[targets[lane] + row + r] += table[keys[row + r] * stride + lane], for TILE lanes and TILE rows r.

    It loads a vector for each row, transposes them in registers, and adds a vector to each line. Interleaving the two
    halves of the list log2(TILE) times is that transposition. Plain loops take over twice as long.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        table, stride, keys, row, targets, out = (
            context.make_array(kind)(context, builder, given).data if isinstance(kind, types.Array) else given
            for kind, given in zip(signature.args, arguments, strict=True)
        )

        def number(array: Any, start: Any, offset: int) -> Any:
            return builder.zext(builder.load(builder.gep(array, [builder.add(start, row.type(offset))])), row.type)

        def address(array: Any, start: Any) -> Any:
            return builder.bitcast(builder.gep(array, [start]), ir.VectorType(ir.DoubleType(), TILE).as_pointer())

        starts = [builder.mul(number(keys, row, r), stride) for r in range(TILE)]
        vectors = [builder.load(address(table, start), align=8) for start in starts]
        halves = np.arange(2 * TILE).reshape(2, TILE).T.reshape(2, TILE).tolist()
        orders = [ir.VectorType(ir.IntType(32), TILE)(half) for half in halves]
        for _ in range(TILE.bit_length() - 1):
            couples = zip(vectors[: TILE // 2], vectors[TILE // 2 :], strict=True)
            vectors = [builder.shuffle_vector(*couple, order) for couple in couples for order in orders]
        for lane, vector in enumerate(vectors):
            target = address(out, builder.add(number(targets, row.type(0), lane), row))
            builder.store(builder.fadd(builder.load(target, align=8), vector), target, align=8)

    return types.void(table, types.intp, keys, types.intp, targets, out), generate


def _word_address(context: Any, builder: Any, kind: Any, array: Any, line: Any, word: Any) -> Any:
    """Of array[line, word * WORD : (word + 1) * WORD], in a contiguous array."""
    array = context.make_array(kind)(context, builder, array)
    start = builder.gep(array.data, [builder.mul(line, builder.extract_value(array.shape, 1))])
    vector = ir.VectorType(context.get_data_type(kind.dtype), WORD)
    return builder.gep(builder.bitcast(start, vector.as_pointer()), [word])


def _comparison(sign: str, if_missing: bool) -> Any:
    """A function that compares one word of a line with a number, and gives a bit for each row."""

    @intrinsic
    def compare(_: Any, array: Any, line: Any, word: Any, number: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
            cells = builder.load(_word_address(context, builder, array, *given[:3]), align=8)
            test = builder.fcmp_unordered if if_missing else builder.fcmp_ordered
            return builder.bitcast(test(sign, cells, _repeat(builder, given[3], WORD)), ir.IntType(WORD))

        return types.int64(array, types.intp, types.intp, types.float64), generate

    return compare


above, above_or_missing, below = _comparison(">", False), _comparison(">", True), _comparison("<", False)


@intrinsic
def add_where(_: Any, array: Any, source: Any, target: Any, word: Any, rows: Any, number: Any) -> Any:
    """Set one word of the line `target` to that of the line `source`, plus the number where `rows` has a bit.

    Integers are added as sets of bits.
    """

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        source, target = (_word_address(context, builder, array, given[0], line, given[3]) for line in given[1:3])
        cells, flags = builder.load(source, align=1), builder.bitcast(given[4], ir.VectorType(ir.IntType(1), WORD))
        add = builder.fadd if isinstance(array.dtype, types.Float) else builder.or_
        builder.store(builder.select(flags, add(cells, _repeat(builder, given[5], WORD)), cells), target, align=1)

    return types.void(array, types.intp, types.intp, types.intp, types.int64, array.dtype), generate


def _define(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    """An operator on two vectors of doubles. A product may be fused with the sum that follows it."""

    @intrinsic
    def apply(_: Any, first: Any, second: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=["contract"])

        return first(first, first), generate

    @overload(operation, jit_options={"forceinline": True})
    def _(first: Any, second: Any) -> Any:
        def on_vectors(first: Any, second: Any) -> Any:
            return apply(first, second)

        return on_vectors if isinstance(first, Vector) else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
