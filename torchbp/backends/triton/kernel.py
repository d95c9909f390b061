"""The table-driven kernel. It serves every circuit, so a new model costs no compilation.

The grid is `[blocks, crews]`. The crews of a block share out the tiles of each task, and cannot
wait for one another: a launch with several crews covers one level, and the next launch follows it
in the stream. One crew takes its block through any number of levels.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchbp.backends.triton.circuit import Op
from torchbp.backends.triton.memory import ACTIVE, SURE, Block, Tile, fetch, mark, put, tile_at
from torchbp.backends.triton.numbers import (
    INFINITY,
    exponential,
    finite_value_of,
    is_lost,
    log_of,
    minus,
    number_of,
    over,
    plus,
    value_of,
)
from torchbp.backends.triton.operations import choose, judge, peak, pick, reduce, send

# A kernel sees only those globals that are constexpr.
SUM, MAX, PEAK = (tl.constexpr(op.value) for op in (Op.SUM, Op.MAX, Op.PEAK))
ARGMAX, DRAW, PICK = (tl.constexpr(op.value) for op in (Op.ARGMAX, Op.DRAW, Op.PICK))
SEND, DIVIDE, ADD = (tl.constexpr(op.value) for op in (Op.SEND, Op.DIVIDE, Op.ADD))
SUBTRACT, GATE, EXP = (tl.constexpr(op.value) for op in (Op.SUBTRACT, Op.GATE, Op.EXP))
TRUST, WRITE, COLLECT = (tl.constexpr(op.value) for op in (Op.TRUST, Op.WRITE, Op.COLLECT))
INDICATE, CLAMP, TALLY = (tl.constexpr(op.value) for op in (Op.INDICATE, Op.CLAMP, Op.TALLY))
READ_INDEX, READ = (tl.constexpr(op.value) for op in (Op.READ_INDEX, Op.READ))


class Edges(NamedTuple):
    """Pointers to where the block's cases come from and go. Most are `[lanes, 1]`."""

    indices: tl.tensor
    index_step: tl.tensor  # From one column to the next.
    given: tl.tensor
    given_step: tl.tensor
    results: tl.tensor
    tally: tl.tensor  # The crew's own part of the log totals.
    sums: tl.tensor  # The block's own row of the shared gradient.


# Triton would otherwise compile anew whenever one of these is 1 or a multiple of 16.
_COUNTS = ["index_row", "index_step", "given_row", "given_step", "result_row", "sum_row"]
_COUNTS += ["cases", "slots", "start", "stop", "turns"]
# Told that these are aligned, it would give a tile's stores to other threads than its loads, and
# move the values between them through shared memory.
_POINTERS = ["work", "status", "tally", "indices", "given", "results", "sums"]


@triton.jit(do_not_specialize=_COUNTS, do_not_specialize_on_alignment=_POINTERS)
def run_tasks(
    tasks: tl.tensor,
    rows: tl.tensor,
    terms: tl.tensor,
    work: tl.tensor,
    shared: tl.tensor,
    status: tl.tensor,
    tally: tl.tensor,
    indices: tl.tensor,
    index_row: tl.tensor,
    index_step: tl.tensor,
    given: tl.tensor,
    given_row: tl.tensor,
    given_step: tl.tensor,
    results: tl.tensor,
    result_row: tl.tensor,
    sums: tl.tensor,
    sum_row: tl.tensor,
    cases: tl.tensor,
    slots: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    turns: tl.tensor,
    height: tl.constexpr,
    lanes: tl.constexpr,
    wide: tl.constexpr,
) -> None:
    """Run the tasks from `start` to `stop`, `turns` times over, for the cases that are active."""
    number, crew = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    lane = tl.arange(0, lanes)[:, None].to(tl.int64)
    case, count = number * lanes + lane, cases.to(tl.int64)
    own = work + (number * slots * (2 * lanes if wide else lanes) + lane)
    edges = Edges(
        indices + case * index_row,
        index_step,
        given + case * given_row,
        given_step,
        results + case * result_row,
        tally + (crew * count + case),
        sums + number * sum_row,
    )
    stride, turn = tl.num_programs(1).to(tl.int64) * height, tl.full((), 0, tl.int64)
    while turn < turns:
        active = tl.load(status + (ACTIVE * count + case), case < count, 0)
        block, going = Block(own, shared, terms, status + case, count, active != 0), tl.max(active)
        task = tl.where(going != 0, start, stop).to(tl.int64)
        turn = tl.where(going != 0, turn + 1, turns)
        # Orders every thread's read of ACTIVE before a JUDGE that comes first in this launch.
        tl.debug_barrier()
        while task < stop:
            record = tasks + task * 3
            op, begin, end = tl.load(record), tl.load(record + 1), tl.load(record + 2)
            first = begin + crew * height
            while first < end:
                tile = tile_at(block, rows, first, end, height)
                _execute(op, block, tile, edges, first - begin, wide)
                first += stride
            # Orders this task's stores before later tasks' loads, and its loads before later tasks
            # reuse the slots. It covers global memory, for the threads of this program.
            tl.debug_barrier()
            task += 1


@triton.jit
def _execute(
    op: tl.tensor, block: Block, tile: Tile, edges: Edges, column: tl.tensor, wide: tl.constexpr
) -> None:
    if op == SUM:
        reduce(block, tile, False, wide)
    elif op > SEND:
        if op <= TRUST:
            _combine(op, block, tile, wide)
        elif op <= COLLECT:
            _write(op, block, tile, edges, column, wide)
        elif op < READ_INDEX:
            _with_number(op, block, tile, edges, wide)
        elif op <= READ:
            _read(op, block, tile, edges, column, wide)
        else:
            judge(block, wide)
    elif op == SEND:
        send(block, tile, wide)
    elif op == MAX:
        reduce(block, tile, True, wide)
    elif op == PEAK:
        peak(block, tile, wide)
    elif op == PICK:
        pick(block, tile, wide)
    elif op == ARGMAX:
        choose(block, tile, False, wide)
    else:
        choose(block, tile, True, wide)


@triton.jit
def _combine(op: tl.tensor, block: Block, tile: Tile, wide: tl.constexpr) -> None:
    left, right = (
        fetch(block, tile.left, tile.live, wide),
        fetch(block, tile.right, tile.live, wide),
    )
    if op == TRUST:
        mark(block, SURE, 1, value_of(left, wide) > value_of(right, wide))
    else:
        nonzero = tl.full(tile.live.shape, False, tl.int1)
        if op == DIVIDE:
            result, nonzero = over(left, right, wide), (left[0] != 0) & (right[0] != 0)
        elif op == ADD:
            result = plus(left, right, wide)
        elif op == SUBTRACT:
            result = minus(left, right, wide)
        elif op == GATE:
            result = tl.where(right[0] == 0, 0, left[0]), left[1]
        else:
            log = value_of(left, wide)
            result, nonzero = exponential(log, value_of(right, wide), wide), log > -INFINITY
        put(block, tile.result, result, tile.live, wide)
        if not wide:
            mark(block, SURE, 0, is_lost(result[0], nonzero))


@triton.jit
def _with_number(op: tl.tensor, block: Block, tile: Tile, edges: Edges, wide: tl.constexpr) -> None:
    left = fetch(block, tile.left, tile.live, wide)
    value = value_of(left, wide)
    number = tile.right.to(value.dtype)
    if op <= CLAMP:
        allowed = ((value == number) | (value == -1)).to(value.dtype)
        state = tl.where(value > 0, tl.minimum(value, number - 1), 0)
        result = number_of(tl.where(op == INDICATE, allowed, state), wide)
        put(block, tile.result, result, tile.live, wide)
    else:
        log = value.to(tl.float64)
        if op != TALLY:
            log = log_of((left[0].to(tl.float64), left[1]), wide)
        terms = tl.where(tile.live, log * tile.right.to(tl.float64), 0)
        # Only this crew adds here. The atomic keeps one tile's sum from overtaking the last's.
        tl.atomic_add(edges.tally, tl.sum(terms, 1, keep_dims=True), block.live, sem="relaxed")


@triton.jit
def _read(
    op: tl.tensor, block: Block, tile: Tile, edges: Edges, first: tl.tensor, wide: tl.constexpr
) -> None:
    column = first + tl.arange(0, tile.live.shape[1])[None, :]
    if op == READ:
        value = tl.load(edges.given + column * edges.given_step, tile.live, 0)
    else:
        index = tl.load(edges.indices + column * edges.index_step, tile.live, 0)
        value = index.to(block.shared.dtype.element_ty)
    put(block, tile.result, number_of(value, wide), tile.live, wide)


@triton.jit
def _write(
    op: tl.tensor, block: Block, tile: Tile, edges: Edges, first: tl.tensor, wide: tl.constexpr
) -> None:
    """The compiler sees that columns are neighbours, and turns the tile over to store it."""
    column = first + tl.arange(0, tile.live.shape[1])[None, :]
    left = fetch(block, tile.left, tile.live, wide)
    value = finite_value_of(left, wide)
    if op == COLLECT:
        sure = tl.load(block.status + SURE * block.cases, block.live, 0) != 0
        total = tl.sum(tl.where(sure, value.to(tl.float64), 0), 0, keep_dims=True)
        tl.store(edges.sums + column, total, tile.exists)
    else:
        if op != WRITE:
            value = log_of(left, wide)
        possible = fetch(block, tile.right, tile.live, wide)[0] != 0
        tl.store(edges.results + column, tl.where(possible, value, float("nan")), tile.live)
