"""Pointers to slots of vectors."""

import operator
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from torchbp.backends.base import Arithmetic
from torchbp.backends.fused.simd import Vector, call_llvm, mangled, widen

CACHE_LINE = 64


@cache
def slot_dtype(arithmetic: Arithmetic, element: type[np.floating], lanes: int) -> np.dtype:
    """One entry for each of `lanes` cases. Numba compiles a kernel for each such dtype."""
    return np.dtype([(arithmetic.name, element, (lanes,))])


class Slots(types.Type):
    """A pointer to slots. `slots[i]` is a `Vector`, and `slots + i` points further on."""

    def __init__(self, vector: Vector, arithmetic: Arithmetic, maximises: bool = False) -> None:
        self.vector, self.arithmetic, self.maximises = vector, arithmetic, maximises
        self.itemsize = vector.element.bitwidth // 8
        # A square tile of this side turns over within one register for each row.
        self.tile = min(vector.lanes, CACHE_LINE // self.itemsize)
        super().__init__(f"Slots({vector}, {arithmetic.name}, {maximises})")


@register_model(Slots)
class _SlotsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, slots: Slots) -> None:
        vector = manager.lookup(slots.vector).get_value_type()
        super().__init__(manager, slots, vector.as_pointer())


@intrinsic
def slots_of(typing: Any, array: Any) -> Any:
    """The start of an array of `slot_dtype`."""
    ((name, field),) = array.dtype.fields.items()
    slots = Slots(Vector(field.type.dtype, field.type.shape[0]), Arithmetic[name])

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.bitcast(data, context.get_value_type(slots))

    return slots(array), lower


@type_callable(operator.add)
def _type_offset(context: Any) -> Any:
    return lambda slots, offset: slots if isinstance(slots, Slots) else None


@type_callable(operator.getitem)
def _type_load(context: Any) -> Any:
    return lambda slots, index: slots.vector if isinstance(slots, Slots) else None


@type_callable(operator.setitem)
def _type_store(context: Any) -> Any:
    return lambda slots, index, value: types.none if isinstance(slots, Slots) else None


@lower_builtin(operator.add, Slots, types.Integer)
def _offset(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    index = context.cast(builder, arguments[1], signature.args[1], types.int64)
    return builder.gep(arguments[0], [index], inbounds=True)


@lower_builtin(operator.getitem, Slots, types.Integer)
def _load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    slot = _offset(context, builder, signature, arguments)
    return builder.load(slot, align=signature.args[0].itemsize)


@lower_builtin(operator.setitem, Slots, types.Integer, types.Any)
def _store(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    slots, _, given = signature.args
    value = widen(context, builder, arguments[2], given, slots.vector)
    builder.store(value, _offset(context, builder, signature, arguments), align=slots.itemsize)
    return context.get_dummy_value()


def _constant(read: Any) -> Any:
    @intrinsic
    def constant(typing: Any, slots: Any) -> Any:
        return types.int64(slots), lambda *_: ir.IntType(64)(int(read(slots)))

    return constant


# Known at compile time, so that branches on them cost nothing.
arithmetic_of = _constant(lambda slots: slots.arithmetic)
maximises = _constant(lambda slots: slots.maximises)
lanes_of = _constant(lambda slots: slots.vector.lanes)
itemsize_of = _constant(lambda slots: slots.itemsize)
tile_of = _constant(lambda slots: slots.tile)


@intrinsic
def viewed_like(typing: Any, slots: Any, like: Any) -> Any:
    """The same memory, as vectors with as many lanes as those of `like`."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(like))

    return like(slots, like), lower


@intrinsic
def maximising(typing: Any, slots: Any) -> Any:
    """The same pointer, in the semiring whose sum is the larger term."""
    retyped = Slots(slots.vector, slots.arithmetic, maximises=True)
    return retyped(slots), lambda context, builder, signature, arguments: arguments[0]


@intrinsic
def picked(typing: Any, slots: Any, offsets: Any) -> Any:
    """For each lane, its own number in the slot at its own offset."""
    vector = Vector(slots.vector.element, offsets.lanes)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes, long = vector.lanes, ir.IntType(64)
        longs, floats = ir.VectorType(long, lanes), context.get_value_type(vector)
        slot_bytes = slots.vector.lanes * slots.itemsize
        within = [lane % slots.vector.lanes * slots.itemsize for lane in range(lanes)]
        places = builder.mul(builder.sext(arguments[1], longs), longs([slot_bytes] * lanes))
        address = builder.ptrtoint(arguments[0], long)
        base = widen(context, builder, address, types.int64, Vector(types.int64, lanes))
        places = builder.add(builder.add(places, longs(within)), base)
        pointers = builder.inttoptr(places, ir.VectorType(floats.element.as_pointer(), lanes))
        every_lane = ir.VectorType(ir.IntType(1), lanes)([1] * lanes)
        name = f"llvm.masked.gather.{mangled(floats)}.v{lanes}p0"
        alignment = ir.IntType(32)(1)
        return call_llvm(builder, name, floats, pointers, alignment, every_lane, floats(None))

    return vector(slots, offsets), lower
