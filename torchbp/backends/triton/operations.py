"""The operations that have terms, on one tile. `circuit.Op` says what each computes.

A loop's count is the same in every thread, so a barrier may stand inside it.
"""

import triton
import triton.language as tl

from torchbp.backends.triton.circuit import SHARED, constant
from torchbp.backends.triton.memory import (
    ACTIVE,
    CHANGED,
    SURE,
    SWEEPS,
    Block,
    Tile,
    fetch,
    mark,
    put,
    term_at,
    terms_of,
)
from torchbp.backends.triton.numbers import (
    INFINITY,
    chosen,
    is_lost,
    larger,
    minus,
    number_of,
    over,
    plus,
    times,
    value_of,
)

_SHARED = tl.constexpr(SHARED)
_DAMPING, _UNDAMPED, _LEAST_CHANGE = (
    tl.constexpr(int(constant(name).at[0])) for name in ("damping", "undamped", "least_change")
)


@triton.jit
def _filled(block: Block, tile: Tile, value: tl.constexpr) -> tl.tensor:
    return tl.full(tile.live.shape, value, block.shared.dtype.element_ty)


@triton.jit
def _zeros(block: Block, tile: Tile) -> tl.tuple:
    return _filled(block, tile, 0), _filled(block, tile, -INFINITY)


@triton.jit
def _constant(block: Block, tile: Tile, address: tl.constexpr, wide: tl.constexpr) -> tl.tuple:
    return fetch(block, tl.full((1, 1), address, tl.int64), tile.live, wide)


@triton.jit
def reduce(block: Block, tile: Tile, maximises: tl.constexpr, wide: tl.constexpr) -> None:
    terms, number = terms_of(block, tile), tl.full((), 0, tl.int64)
    total, lost = _zeros(block, tile), tl.full(tile.live.shape, False, tl.int1)
    while number < terms[2]:
        left_offset, right_offset, live = term_at(block, terms, number)
        left = fetch(block, tile.left + left_offset, live, wide)
        right = fetch(block, tile.right + right_offset, live, wide)
        product = times(left, right, wide)
        total = larger(total, product, wide) if maximises else plus(total, product, wide)
        if not wide:
            lost |= is_lost(product[0], (left[0] != 0) & (right[0] != 0))
        number += 1
    put(block, tile.result, total, tile.live, wide)
    if not wide:
        mark(block, SURE, 0, lost | (tl.abs(total[0]) == INFINITY))


@triton.jit
def peak(block: Block, tile: Tile, wide: tl.constexpr) -> None:
    terms, number = terms_of(block, tile), tl.full((), 0, tl.int64)
    high = value_of(fetch(block, tile.right, tile.live, wide), wide)
    while number < terms[2]:
        offset, _, live = term_at(block, terms, number)
        value = value_of(fetch(block, tile.left + offset, live, wide), wide)
        high = tl.where(live & (value > high), value, high)
        number += 1
    put(block, tile.result, number_of(high, wide), tile.live, wide)


@triton.jit
def choose(block: Block, tile: Tile, draws: tl.constexpr, wide: tl.constexpr) -> None:
    """`bar` is the largest weight so far, or what remains of a draw's threshold."""
    terms, number = terms_of(block, tile), tl.full((), 0, tl.int64)
    bar, state = fetch(block, tile.right, tile.live, wide), _filled(block, tile, 0)
    while number < terms[2]:
        offset, _, live = term_at(block, terms, number)
        weight = fetch(block, tile.left + offset, live, wide)
        rest = minus(bar, weight, wide)
        takes = (weight[0] > 0) & (bar[0] >= 0) if draws else rest[0] < 0
        state = tl.where(takes, number.to(state.dtype), state)
        bar = rest if draws else chosen(takes, weight, bar, wide)
        number += 1
    put(block, tile.result, number_of(state, wide), tile.live, wide)


@triton.jit
def pick(block: Block, tile: Tile, wide: tl.constexpr) -> None:
    terms, number = terms_of(block, tile), tl.full((), 0, tl.int64)
    address = tl.broadcast_to(tile.right, tile.live.shape)
    while number < terms[2]:
        offset, stride, live = term_at(block, terms, number)
        state = value_of(fetch(block, tile.left + offset, live, wide), wide)
        address += state.to(tl.int64) * stride
        number += 1
    put(block, tile.result, fetch(block, address, tile.live, wide), tile.live, wide)


@triton.jit
def send(block: Block, tile: Tile, wide: tl.constexpr) -> None:
    """A new zero is not damped. `base.Sweeping` defines the change."""
    terms, number = terms_of(block, tile), tl.full((), 0, tl.int64)
    zero = _zeros(block, tile)
    total = zero
    while number < terms[2]:
        offset, _, live = term_at(block, terms, number)
        total = plus(total, fetch(block, tile.left + offset, live, wide), wide)
        number += 1
    scale = over(_constant(block, tile, _UNDAMPED, wide), total, wide)
    damping = _constant(block, tile, _DAMPING, wide)
    least = _least_change(block, wide)

    lost = is_lost(scale[0], total[0] != 0)
    largest, weighted, mass = zero, zero, zero
    number = tl.full((), 0, tl.int64)
    while number < terms[2]:
        offset, entry, live = term_at(block, terms, number)
        value = fetch(block, tile.left + offset, live, wide)
        old = fetch(block, tile.right + entry, live, wide)
        share = times(value, scale, wide)
        lost |= is_lost(share[0], value[0] != 0)
        new = chosen(value[0] > 0, plus(share, times(old, damping, wide), wide), zero, wide)
        if least > 0:
            back, step = fetch(block, tile.result + entry, live, wide), minus(new, old, wide)
            gap = tl.abs(step[0]), step[1]
            largest = larger(largest, gap, wide)
            weighted = larger(weighted, times(gap, back, wide), wide)
            mass = plus(mass, times(larger(new, old, wide), back, wide), wide)
        # Orders every thread's read of the old entry before its overwriting, whichever threads
        # the compiler gives the two.
        tl.debug_barrier()
        put(block, tile.right + entry, new, live, wide)
        number += 1
    change = tl.maximum(value_of(largest, wide), value_of(over(weighted, mass, wide), wide))
    mark(block, CHANGED, 1, tile.live & (change >= least))
    if not wide:
        mark(block, SURE, 0, lost)


@triton.jit
def judge(block: Block, wide: tl.constexpr) -> None:
    status, cases, live = block.status, block.cases, block.live
    changed, least = tl.load(status + CHANGED * cases, live, 0), _least_change(block, wide)
    converged = (changed == 0) & (tl.full(live.shape, least, least.dtype) > 0)
    sweeps, sure = (
        tl.load(status + SWEEPS * cases, live, 0),
        tl.load(status + SURE * cases, live, 0),
    )
    # Several threads hold each case's status. This orders all their reads before the stores.
    tl.debug_barrier()
    tl.store(status + SWEEPS * cases, tl.where(converged, 1 - sweeps, sweeps - 1), live)
    tl.store(status + ACTIVE * cases, tl.where(converged, 0, sure), live)
    tl.store(status + CHANGED * cases, 0, live)


@triton.jit
def _least_change(block: Block, wide: tl.constexpr) -> tl.tensor:
    """A constant's value is the whole of it, even in wide arithmetic."""
    return tl.load(block.shared + (_LEAST_CHANGE - _SHARED) * (2 if wide else 1))
