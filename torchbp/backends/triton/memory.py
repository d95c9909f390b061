"""The memory of the table-driven kernel, and what one tile of rows sees of it.

A block is some cases, one in each lane. The workspace is `[blocks, slots, parts, lanes]` and the
shared cells are `[cells, parts]`, where a wide number has two parts. So the threads of a warp
reach neighbouring addresses. A tile is `[lanes, rows]`: where the compiler cannot tell which
axis is contiguous, Triton 3.6 lays threads along the first. Triton 3.9 takes the last, which is as
right but coalesces less, and a `max_contiguous` hint crashes it.

`status` is `[4, cases]`, of whole numbers. While tasks run, threads only ever store one same value
in a case's `SURE` or `CHANGED`, so their order cannot matter; these are read in a later level.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchbp.backends.triton import circuit
from torchbp.backends.triton.numbers import tidied

# SWEEPS is negative until the case converges.
SURE, ACTIVE, CHANGED, SWEEPS = (tl.constexpr(row) for row in range(4))
_SHARED = tl.constexpr(circuit.SHARED)
_FIRST, _LENGTH = tl.constexpr(circuit.FIRST), tl.constexpr(circuit.LENGTH)
_LEFT, _RIGHT = tl.constexpr(circuit.LEFT), tl.constexpr(circuit.RIGHT)


class Block(NamedTuple):
    """Pointers. Those that differ from lane to lane are `[lanes, 1]`."""

    work: tl.tensor  # To slot 0.
    shared: tl.tensor
    terms: tl.tensor
    status: tl.tensor  # To the case's SURE.
    cases: tl.tensor  # Their count, which is the step from one row of `status` to the next.
    live: tl.tensor  # Whether the lane holds a case that is active.


class Tile(NamedTuple):
    """Each field is `[1, rows]`, but for the last two."""

    result: tl.tensor
    left: tl.tensor
    right: tl.tensor
    record: tl.tensor  # A pointer to the row.
    exists: tl.tensor
    live: tl.tensor  # [lanes, rows]: whether the row exists and the lane is live.
    longest: tl.tensor  # A pointer to the length of the first row, which no other exceeds.


@triton.jit
def tile_at(
    block: Block, rows: tl.tensor, first: tl.tensor, stop: tl.tensor, height: tl.constexpr
) -> Tile:
    row = first + tl.arange(0, height)[None, :].to(tl.int64)
    record, exists = rows + row * 5, row < stop
    return Tile(
        tl.load(record, exists, 0).to(tl.int64),
        tl.load(record + _LEFT, exists, 0).to(tl.int64),
        tl.load(record + _RIGHT, exists, 0).to(tl.int64),
        record,
        exists,
        exists & block.live,
        rows + (first * 5 + _LENGTH),
    )


@triton.jit
def terms_of(block: Block, tile: Tile) -> tl.tuple:
    """A pointer to each row's first term, how many it has, and the most that any has."""
    first = tl.load(tile.record + _FIRST, tile.exists, 0).to(tl.int64)
    length = tl.load(tile.record + _LENGTH, tile.exists, 0).to(tl.int64)
    return block.terms + first * 2, length, tl.load(tile.longest).to(tl.int64)


@triton.jit
def term_at(block: Block, terms: tl.tuple, number: tl.tensor) -> tl.tuple:
    """The left and the right offset, and the lanes in which the term counts."""
    pair, exists = terms[0] + number * 2, number < terms[1]
    left, right = tl.load(pair, exists, 0), tl.load(pair + 1, exists, 0)
    return left.to(tl.int64), right.to(tl.int64), exists & block.live


@triton.jit
def fetch(block: Block, address: tl.tensor, live: tl.tensor, wide: tl.constexpr) -> tl.tuple:
    """The number in a cell of either kind, or 0 where not `live`."""
    lanes: tl.constexpr = block.work.shape[0]
    parts: tl.constexpr = 2 if wide else 1
    own = address >= 0
    place = tl.where(
        own, block.work + address * (parts * lanes), block.shared + (address - _SHARED) * parts
    )
    value = tl.load(place, live, 0)
    exponent = tl.load(place + tl.where(own, lanes, 1), live, float("-inf")) if wide else value
    return value, exponent


@triton.jit
def put(
    block: Block, address: tl.tensor, number: tl.tuple, live: tl.tensor, wide: tl.constexpr
) -> None:
    lanes: tl.constexpr = block.work.shape[0]
    value, exponent = tidied(number, wide)
    place = block.work + address * (2 * lanes if wide else lanes)
    tl.store(place, value, live)
    if wide:
        tl.store(place + lanes, exponent, live)


@triton.jit
def mark(block: Block, row: tl.constexpr, value: tl.constexpr, where: tl.tensor) -> None:
    """Set a case's flag if any row of the tile says so."""
    tl.store(block.status + tl.full(where.shape, row * block.cases, tl.int64), value, where)
