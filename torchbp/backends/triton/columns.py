"""How unrolled kernels reach memory. A tile is some columns, `[lanes, width]`."""

import triton
import triton.language as tl

# Triton's coalescing pass takes time quadratic in the whole kernel for each load and store, which
# comes to minutes, unless the pointer is a loop's variable. Hence two loops that run once.
# A pointer to bools would be cast inside the loop, and so be no such variable.


@triton.jit
def load(places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values, turn = tl.full(places.shape, 0, places.dtype.element_ty), tl.full((), 0, tl.int32)
    while turn < 1:
        values, places, turn = tl.load(places, mask, 0), places + 1, turn + 1
    return values


@triton.jit
def store(places: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    turn = tl.full((), 0, tl.int32)
    while turn < 1:
        tl.store(places, values, mask)
        places, turn = places + 1, turn + 1


@triton.jit
def load_tile(
    matrix: tl.tensor,
    row: tl.tensor,
    step: tl.tensor,
    case: tl.tensor,
    live: tl.tensor,
    first: tl.constexpr,
    count: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """Each thread reads its own case. The rows of a warp are one stretch of memory, whose every
    sector is fetched once and then found in the cache."""
    column = first + tl.arange(0, width)[None, :]
    places = case[:, None] * row + column.to(tl.int64) * step
    return load(matrix + places, live[:, None] & (column < count))


@triton.jit
def store_tile(
    matrix: tl.tensor,
    case: tl.tensor,
    live: tl.tensor,
    tile: tl.tensor,
    possible: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
) -> None:
    column = first + tl.arange(0, tile.shape[1])[None, :]
    values = tl.where(possible[:, None], tile, float("nan"))
    store(matrix + case[:, None] * count + column, values, live[:, None] & (column < count))


@triton.jit
def collect_tile(
    sums: tl.tensor, tile: tl.tensor, counted: tl.tensor, first: tl.tensor, count: tl.tensor
) -> None:
    """Sum the `counted` lanes into the program's own row of `sums`."""
    column = first + tl.arange(0, tile.shape[1])
    total = tl.sum(tl.where(counted[:, None], tile, 0).to(tl.float64), 0)
    store(sums + tl.program_id(0).to(tl.int64) * count + column, total, column < count)


@triton.jit
def split_columns(tile: tl.tensor) -> tl.tuple:
    """The even and the odd ones. A single column has no second axis."""
    if tile.shape[1] > 2:
        tile = tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2))
    return tl.split(tile)


@triton.jit
def join_columns(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    tile = tl.join(even, odd)
    if len(even.shape) > 1:
        tile = tl.reshape(tile, (even.shape[0], 2 * even.shape[1]))
    return tile
