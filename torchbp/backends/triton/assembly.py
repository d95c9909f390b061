"""A circuit as the integer tables that drive the kernel, its buffers placed in reused slots."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from torchbp.backends.allocator import Allocator
from torchbp.backends.triton.circuit import (
    FIRST,
    LEFT,
    LENGTH,
    RESULT,
    RIGHT,
    Cells,
    Circuit,
    Op,
    Pattern,
    Statement,
)

ROW_BYTES, TERM_BYTES = 20, 8


class Assembly(NamedTuple):
    """A task is the rows of one level that have one operation, the longest first."""

    tasks: np.ndarray  # [tasks, 3]: the operation, the first row and the end of the rows
    rows: np.ndarray  # [rows, 5], as in a `Pattern`
    terms: np.ndarray  # [terms, 2]
    levels: np.ndarray  # The first task of each level, and then the end of the tasks.
    work: np.ndarray  # For each level, its terms in all.
    slots: int
    kept: np.ndarray  # The slots of the cells that were to be kept.


class _Places(NamedTuple):
    """The statements that share a pattern, as columns with an entry for each place."""

    pattern: Pattern
    levels: np.ndarray
    ops: np.ndarray
    addresses: np.ndarray  # [places, 3]: the result, left and right

    def is_address(self) -> np.ndarray:
        numbered = (self.ops >= Op.INDICATE) & (self.ops <= Op.TALLY_LOG)
        return ~numbered[:, None] | [True, True, False]


def assemble(circuit: Circuit, kept: Cells | None = None) -> Assembly:
    by_pattern: dict[Pattern, list[Statement]] = defaultdict(list)
    for statement in circuit.statements:
        by_pattern[statement.pattern].append(statement)
    groups = [_places(pattern, statements) for pattern, statements in by_pattern.items()]
    kept_at = np.zeros(0, np.int64) if kept is None else kept.at
    bounds = np.array(circuit.bounds)
    shifts, slots = _allocate(bounds, groups, kept_at, circuit.levels)

    def placed(addresses: np.ndarray) -> np.ndarray:
        return addresses + shifts[bounds[:-1].searchsorted(addresses, "right")]

    rows, keys, first_term = [np.zeros((0, 5), np.int32)], [np.zeros(0, np.int64)], 0
    for group in groups:
        bases = np.full((len(group.ops), 5), [0, first_term, 0, 0, 0], np.int32)
        bases[:, [RESULT, LEFT, RIGHT]] = np.where(
            group.is_address(), placed(group.addresses), group.addresses
        )
        own = group.pattern.rows.astype(np.int32)
        rows.append((bases[:, None] + own).reshape(-1, 5))
        keys.append((group.levels * len(Op) + group.ops).repeat(len(own)))
        first_term += len(group.pattern.terms)
    all_rows, all_keys = np.concatenate(rows), np.concatenate(keys)
    order = np.argsort((all_keys << 31) - all_rows[:, LENGTH], kind="stable")
    all_rows, all_keys = all_rows[order], all_keys[order]

    starts = np.flatnonzero(np.diff(all_keys, prepend=-1))
    levels, ops = np.divmod(all_keys[starts], len(Op))
    firsts = np.flatnonzero(np.diff(levels, prepend=-1))
    terms = [np.zeros((1, 2), np.int32)] if not groups else [g.pattern.terms for g in groups]
    assert all_rows[:, FIRST].min(initial=0) >= 0, "Too many terms for 32 bits."
    return Assembly(
        tasks=np.stack([ops, starts, np.append(starts, len(all_keys))[1:]], 1),
        rows=all_rows,
        terms=np.concatenate(terms, dtype=np.int32),
        levels=np.append(firsts, len(starts)),
        work=np.add.reduceat(np.maximum(all_rows[:, LENGTH], 1), starts[firsts], dtype=np.int64),
        slots=slots,
        kept=placed(kept_at),
    )


def _places(pattern: Pattern, statements: list[Statement]) -> _Places:
    levels, ops, _, *roles = zip(*statements, strict=True)
    counts = [max(len(s.result), len(s.left), len(s.right)) for s in statements]
    columns = [
        np.concatenate(
            [at if len(at) == n else at.repeat(n) for at, n in zip(role, counts, strict=True)]
        )
        for role in roles
    ]
    return _Places(pattern, np.repeat(levels, counts), np.repeat(ops, counts), np.stack(columns, 1))


def _allocate(
    bounds: np.ndarray, groups: list[_Places], kept: np.ndarray, levels: int
) -> tuple[np.ndarray, int]:
    """How far each buffer moves, after a 0 for the cells that lie in none; and the slots in all.

    A buffer's slots go to another only in a level after the last that touches it.
    """
    first, last = np.full(len(bounds), levels + 1), np.zeros(len(bounds), np.int64)
    for group in groups:
        real = group.is_address()
        buffers = bounds.searchsorted(group.addresses[real], "right")
        when = np.broadcast_to(group.levels[:, None], real.shape)[real]
        np.minimum.at(first, buffers, when)
        np.maximum.at(last, buffers, when)
    last[bounds.searchsorted(kept, "right")] = levels

    used = np.flatnonzero(first[1:] <= levels) + 1
    # In each level, buffers are taken before any is given back.
    events = np.argsort(np.concatenate([2 * first[used], 2 * last[used] + 1]), kind="stable")
    allocator, sizes = Allocator(int(bounds[0])), np.diff(bounds)[used - 1].tolist()
    starts = [0] * len(used)
    for event in events.tolist():
        if event < len(used):
            starts[event] = allocator.take(sizes[event])
        else:
            allocator.give_back(starts[event - len(used)], sizes[event - len(used)])
    shifts = np.zeros(len(bounds), np.int64)
    shifts[used] = starts - bounds[used - 1]
    return shifts, allocator.peak
