"""SIMD values for Numba, whose operators act on every lane at once.

LLVM splits a `Vector` into as many registers as the processor needs, so one kernel serves every
instruction set. Scalars and one-lane vectors broadcast.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable


class Vector(types.Type):
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector({element}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), list(lanes))
    return builder.shuffle_vector(first, second, mask)


def widen(context: Any, builder: Any, value: Any, given: Any, wanted: Vector) -> Any:
    """Code for `value` as a `wanted` vector."""
    if not isinstance(given, Vector):
        single = context.get_value_type(Vector(wanted.element, 1))(ir.Undefined)
        scalar = context.cast(builder, value, given, wanted.element)
        value = builder.insert_element(single, scalar, ir.IntType(32)(0))
    if value.type.count == wanted.lanes:
        return value
    return shuffle(builder, value, value, [0] * wanted.lanes)


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def mangled(vector: Any) -> str:
    """An LLVM vector type as the names of intrinsics spell it."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _widest(*operands: Any) -> Vector | None:
    vectors = [operand for operand in operands if isinstance(operand, Vector)]
    return max(vectors, key=lambda vector: vector.lanes, default=None)


Emitter = Callable[[Any, Any, Any], Any]


def _binary(function: Any, on_floats: Emitter | None, on_integers: Emitter, test: bool) -> None:
    @type_callable(function)
    def infer(context: Any) -> Any:
        def result_type(left: Any, right: Any) -> Vector | None:
            vector = _widest(left, right)
            return Vector(types.boolean, vector.lanes) if vector and test else vector

        return result_type

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = _widest(*signature.args)
        assert vector is not None
        emit = on_floats if isinstance(vector.element, types.Float) else on_integers
        assert emit is not None
        pairs = zip(arguments, signature.args, strict=True)
        return emit(builder, *[widen(context, builder, *pair, vector) for pair in pairs])

    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *operands)(lower)


def _instruction(name: str, **options: Any) -> Emitter:
    return lambda builder, left, right: getattr(builder, name)(left, right, **options)


def _comparison(name: str, symbol: str) -> Emitter:
    return lambda builder, left, right: getattr(builder, name)(symbol, left, right)


def _choice(name: str, symbol: str) -> Emitter:
    test = _comparison(name, symbol)
    return lambda builder, left, right: builder.select(test(builder, left, right), left, right)


def maximum(left: Any, right: Any) -> Any:
    """Lane by lane; `right` where either is NaN."""


def minimum(left: Any, right: Any) -> Any:
    """Lane by lane; `right` where either is NaN."""


# "contract" lets a product and a sum fuse, and permits no other reordering.
_binary(operator.add, _instruction("fadd", flags=["contract"]), _instruction("add"), False)
_binary(operator.sub, _instruction("fsub", flags=["contract"]), _instruction("sub"), False)
_binary(operator.mul, _instruction("fmul", flags=["contract"]), _instruction("mul"), False)
_binary(operator.truediv, _instruction("fdiv"), _instruction("sdiv"), False)
_binary(operator.or_, None, _instruction("or_"), False)
_binary(operator.and_, None, _instruction("and_"), False)
_binary(operator.lshift, None, _instruction("shl"), False)
_binary(operator.rshift, None, _instruction("ashr"), False)
for _function, _symbol in ((operator.eq, "=="), (operator.lt, "<"), (operator.gt, ">")):
    _tests = _comparison("fcmp_ordered", _symbol), _comparison("icmp_signed", _symbol)
    _binary(_function, *_tests, test=True)
for _choose, _symbol in ((maximum, ">"), (minimum, "<")):
    _binary(_choose, _choice("fcmp_ordered", _symbol), _choice("icmp_signed", _symbol), False)


@intrinsic
def where(typing: Any, test: Any, chosen: Any, otherwise: Any) -> Any:
    """One of `chosen` and `otherwise` must be a vector."""
    values = _widest(chosen, otherwise)
    assert values is not None
    vector = Vector(values.element, test.lanes)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments[1:], signature.args[1:], strict=True)
        return builder.select(arguments[0], *[widen(context, builder, *p, vector) for p in pairs])

    return vector(test, chosen, otherwise), lower


@intrinsic
def spread(typing: Any, like: Any, value: Any) -> Any:
    """`value` in every lane of a vector of the same type as `like`."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return widen(context, builder, arguments[1], signature.args[1], like)

    return like(like, value), lower


@intrinsic
def leading_true(typing: Any, test: Any) -> Any:
    """How many lanes come before the first false one."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], ir.IntType(test.lanes))
        return builder.zext(builder.cttz(builder.not_(bits), ir.IntType(1)(0)), ir.IntType(64))

    return types.int64(test), lower


def _conversion(on_floats: str, on_integers: str) -> Any:
    @intrinsic
    def convert(typing: Any, vector: Any) -> Any:
        floats = isinstance(vector.element, types.Float)
        element = getattr(types, f"{'int' if floats else 'float'}{vector.element.bitwidth}")
        result = Vector(element, vector.lanes)

        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            emit = getattr(builder, on_floats if floats else on_integers)
            return emit(arguments[0], context.get_value_type(result))

        return result(vector), lower

    return convert


# Both take floats to integers of the same width, and integers to floats.
same_bits = _conversion("bitcast", "bitcast")
same_value = _conversion("fptosi", "sitofp")


@intrinsic
def is_double(typing: Any, vector: Any) -> Any:
    """Whether lanes have 64 bits: a constant, so that the branch not taken costs nothing."""
    return types.boolean(vector), lambda *_: ir.IntType(1)(vector.element.bitwidth == 64)


@intrinsic
def magnitude(typing: Any, vector: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (values,) = arguments
        return call_llvm(builder, f"llvm.fabs.{mangled(values.type)}", values.type, values)

    return vector(vector), lower


def first_lanes(context: Any, builder: Any, count: Any, lanes: int) -> Any:
    """Code for a mask of the first `count` lanes."""
    counts = widen(context, builder, count, types.int64, Vector(types.int32, lanes))
    return builder.icmp_signed("<", ir.Constant(counts.type, list(range(lanes))), counts)


@intrinsic
def sum_first(typing: Any, vector: Any, count: Any) -> Any:
    """The sum of the first `count` lanes."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, lanes = arguments[0], vector.lanes
        mask = first_lanes(context, builder, arguments[1], lanes)
        values = builder.select(mask, values, values.type(None))
        while lanes := lanes // 2:
            halves = (shuffle(builder, values, values, range(i, i + lanes)) for i in (0, lanes))
            values = builder.fadd(*halves)
        return builder.extract_element(values, ir.IntType(32)(0))

    return vector.element(vector, types.int64), lower
