"""Translating a plan into the kernel's instructions, the same for every arithmetic and width."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from torchbp.backends.allocator import Allocator
from torchbp.backends.fused.encoding import (
    HEADER,
    INSTRUCTION,
    REGISTERS,
    SHARED_TABLE,
    Layout,
    Op,
)
from torchbp.backends.fused.patterns import Pattern
from torchbp.backends.storage import stored_order, stored_size
from torchbp.plan.selection import choices_of
from torchbp.plan.steps import (
    Add,
    Contract,
    Deliver,
    Emit,
    Gather,
    Indicate,
    Lookup,
    Maximise,
    Operand,
    Plan,
    Seed,
    Select,
    Step,
    axes_of,
    operands_read,
    spent_operands,
)

# Columns are staged a whole tile at a time, and no tile is wider than this.
TILE = 16
# The mean entries of a result, up to which the overhead of instructions is what counts.
_SMALL_OPERAND = 44
# Reading a different entry for each lane takes as long as this many multiply-adds.
_GATHER_COST = 8
# With more columns of shared gradient than this for each step, a copy for each lane would be most
# of the memory traffic. They are then summed over the lanes as they are made.
_MOST_STAGED_PER_STEP = 32
_OUTPUTS = Emit, Deliver
# With the right operand in the workspace, and among the shared tables.
_CONTRACTIONS = {
    Contract: (Op.CONTRACT, Op.CONTRACT_SHARED),
    Maximise: (Op.MAXIMISE, Op.MAXIMISE_SHARED),
}


class Tables(NamedTuple):
    instructions: np.ndarray
    code: np.ndarray
    shared_tables: np.ndarray
    shared_sources: np.ndarray  # For each shared slot, the entry of the plan's `shared` input.
    shared_logs: np.ndarray  # For each shared slot, whether that entry is a log.


def is_small(plan: Plan) -> bool:
    """Whether broad slots suit a plan. They exclude bundles, which fill the registers."""
    results = [step.result for step in plan.steps if isinstance(step, Contract)]
    size_of = cache(plan.size)
    entries = sum([stored_size(size_of(result.scope), result.support) for result in results])
    return entries <= _SMALL_OPERAND * len(results)


class Program:
    """A plan laid out in slots. The index lists, which can be large, are built on first use."""

    def __init__(self, plan: Plan, bundled: bool) -> None:
        self._plan = plan
        self._instructions: list[tuple[int, int, int, int, int, int, int]] = []
        self._pieces: list[Pattern | np.ndarray] = []  # Of `code`; instructions hold their numbers.
        self._piece_of: dict[object, int] = {}
        self._shared_tables: list[tuple[int, int, int]] = []
        self._shared_sources: list[np.ndarray] = []
        self._shared_slots = 0
        self._shared_address: dict[object, int] = {}
        self._in_shared: dict[Operand, int] = {}
        self._in_work: dict[Operand, tuple[int, int]] = {}  # (address, entries)
        self._spare: dict[int, list[int]] = defaultdict(list)  # Addresses, by their entries.
        self.multiply_adds = 0
        self.bundled = bundled

        indices = REGISTERS
        per_case = indices + plan.index_columns + TILE
        marginals = per_case + plan.per_case_columns + TILE
        gradient = marginals + plan.marginal_columns + TILE
        self._staging = Layout(indices, per_case, marginals, gradient, 0, 0)
        self.collects = plan.gradient_columns > _MOST_STAGED_PER_STEP * len(plan.steps)
        staged_end = gradient + (0 if self.collects else plan.gradient_columns)
        self._allocator = Allocator(staged_end)

        common: list[Step] = []
        each_block: list[Step] = []
        for step in plan.steps:
            (each_block if type(step) in _OUTPUTS or step[0].batched else common).append(step)
        self._translate(common, {plan.total}.union(*map(operands_read, each_block)))
        common_count = len(self._instructions)
        # Deliveries add to their columns, and a variable with one state has no choice to write.
        emits = any(isinstance(step, Emit) for step in each_block)
        if (plan.marginal_columns or plan.gradient_columns) and not emits:
            self._instructions.append((Op.CLEAR, marginals, 0, 0, staged_end - marginals, 0, 0))
        self._translate(each_block, {plan.total, *self._in_work})

        total = 0 if plan.total is None else self._in_work[plan.total][0]
        self.layout = self._staging._replace(total=total, common=common_count)
        self.slots = self._allocator.peak
        code = sum(p.most_code if isinstance(p, Pattern) else len(p) for p in self._pieces)
        self.table_bytes = 4 * code + 16 * self._shared_slots
        self.table_bytes += INSTRUCTION.itemsize * len(self._instructions)

    @cached_property
    def tables(self) -> Tables:
        code_type = np.int32 if max(self.slots, self._shared_slots) < 2**31 else np.int64
        pieces = [
            (piece.code() if isinstance(piece, Pattern) else piece).astype(code_type)
            for piece in self._pieces
        ]
        instructions = np.array(self._instructions, INSTRUCTION)
        starts = np.cumsum([0] + [len(piece) for piece in pieces])[instructions["places"]]
        instructions["places"] = starts
        instructions["pattern"] += starts
        shared = np.array(self._shared_tables, SHARED_TABLE)
        sources = np.concatenate([np.zeros(0, np.int64), *self._shared_sources])
        logs = np.repeat(shared["log"] != 0, HEADER + shared["count"])
        code = np.concatenate([np.zeros(0, code_type), *pieces])
        return Tables(instructions, code, shared, sources, logs)

    def _translate(self, steps: list[Step], kept: set[Operand | None]) -> None:
        for step, spent in zip(steps, spent_operands(steps, kept), strict=True):
            if isinstance(step, Contract):
                self._contract(step)
            else:
                self._transfer(step)
            for operand in spent:
                if operand in self._in_work:
                    address, size = self._in_work.pop(operand)
                    # Small operands come in few sizes, so merging their holes only takes time.
                    if self.bundled or size > _SMALL_OPERAND:
                        self._allocator.give_back(address - HEADER, HEADER + size)
                    else:
                        self._spare[size].append(address)

    def _transfer(self, step: Step) -> None:
        staging = self._staging
        match step:
            case Emit():
                self._emit(step)
            case Indicate(result, column, states):
                self._read(Op.INDICATE, result, staging.indices + column, states)
            case Gather(result, start, entries, log) if result.batched:
                op = Op.GATHER_LOGS if log else Op.GATHER
                self._read(op, result, staging.per_case + start, entries)
            case Gather(result, start, entries, log):
                key = start, id(entries), result.support
                self._in_shared[result] = self._share(
                    key, lambda: start + entries[self._stored_order(result)], log
                )
            case Lookup():
                self._look_up(step)
            case Select():
                self._select(step)
            case Add(result, left, right):
                operands = self._place(result), self._in_work[left][0], self._in_work[right][0]
                self._instructions.append((Op.ADD, *operands, self._in_work[result][1], 0, 0))
            case Seed(result, None, start, entries):
                self._read(Op.SEED_TOTAL, result, staging.per_case + start, entries)
            case Seed(result, Operand() as source, start, entries):
                address = self._in_work[source][0]
                self._read(Op.SEED, result, staging.per_case + start, entries, address)
            case Deliver():
                self._deliver(step)

    def _deliver(self, step: Deliver) -> None:
        assert self._plan.total is not None
        op, columns = Op.DELIVER, self._staging.marginals
        if not step.leaf.result.batched:
            op, columns = (Op.COLLECT, 0) if self.collects else (op, self._staging.gradient)
        (address, size), total = self._in_work[step.source], self._in_work[self._plan.total][0]
        places = self._places(step.source, step.entries)
        self._instructions.append((op, columns + step.start, address, total, size, places, 0))

    def _place(self, operand: Operand, size: int = 0) -> int:
        size = size or stored_size(self._plan.size(operand.scope), operand.support)
        spare = self._spare[size]
        address = spare.pop() if spare else self._allocator.take(HEADER + size) + HEADER
        self._in_work[operand] = address, size
        return address

    def _stored_order(self, operand: Operand) -> np.ndarray:
        return stored_order([self._plan.sizes[v] for v in operand.scope], operand.support)

    def _add_piece(self, key: object, piece: Pattern | np.ndarray) -> int:
        self._piece_of[key] = len(self._pieces)
        self._pieces.append(piece)
        return self._piece_of[key]

    def _places(self, operand: Operand, entries: np.ndarray) -> int:
        """The piece that pairs each stored entry of `operand` with one of `entries`."""
        key = id(entries), operand.support
        if key not in self._piece_of:
            self._add_piece(key, entries[self._stored_order(operand)])
        return self._piece_of[key]

    def _read(
        self, op: int, operand: Operand, left: int, entries: np.ndarray, right: int = 0
    ) -> None:
        if operand not in self._in_work:
            self._place(operand)
        address, size = self._in_work[operand]
        places = self._places(operand, entries)
        self._instructions.append((op, address, left, right, size, places, 0))

    def _share(self, key: object, sources: Callable[[], np.ndarray], log: bool) -> int:
        """The address of a shared table, which is stored once however often it is read."""
        if key not in self._shared_address:
            self._shared_sources += np.zeros(HEADER, np.int64), (entries := sources())
            self._shared_address[key] = self._shared_slots + HEADER
            self._shared_tables.append((self._shared_slots + HEADER, len(entries), log))
            self._shared_slots += HEADER + len(entries)
        return self._shared_address[key]

    def _look_up(self, step: Lookup) -> None:
        table = self._share(step.start, lambda: step.start + np.arange(step.size), step.log)
        picks = [(self._staging.indices + column, *rest) for column, *rest in step.picks]
        entries = step.entries[self._stored_order(step.result)]
        piece = self._add_piece(step.result, np.concatenate([picks, -1, entries], None))
        self.multiply_adds += _GATHER_COST * len(entries)
        address = self._place(step.result)
        self._instructions.append((Op.LOOK_UP, address, 0, table, len(entries), piece, 0))

    def _select(self, step: Select) -> None:
        left, right = self._lanes_first(step.left, step.right)
        sizes, columns = self._plan.sizes, self._staging.marginals
        given, options = choices_of(step._replace(left=left, right=right), sizes)
        code = [-1 if step.draw is None else self._staging.per_case + step.draw]
        code += [number for v, *strides in given for number in (columns + v, *strides)]
        code += [-1, *[n for v in reversed(step.result.scope) for n in (columns + v, sizes[v])], -1]
        piece = self._add_piece(step.result, np.concatenate([code, options], None))
        self.multiply_adds += 2 * _GATHER_COST * len(options)
        op = Op.SELECT_SHARED if right in self._in_shared else Op.SELECT
        addresses = self._place(step.result), self._in_work[left][0], self._right_address(right)
        self._instructions.append((op, *addresses, len(options), piece, 0))

    def _lanes_first(self, left: Operand, right: Operand) -> tuple[Operand, Operand]:
        """Only a right operand may be a shared table, so one of two is copied into the lanes."""
        if left not in self._in_work and right in self._in_work:
            return right, left
        if left not in self._in_work:
            start, count = self._place(left) - HEADER, HEADER + self._in_work[left][1]
            source = self._in_shared[left] - HEADER
            self._instructions.append((Op.COPY_SHARED, start, source, 0, count, 0, 0))
        return left, right

    def _right_address(self, right: Operand) -> int:
        return self._in_shared[right] if right in self._in_shared else self._in_work[right][0]

    def _contract(self, step: Contract) -> None:
        result, left, right = step
        if left not in self._in_work:
            left, right = self._lanes_first(left, right)
        axes = axes_of((result, left, right), self._plan.sizes)
        key = axes, (result.support, left.support, right.support)
        if (piece := self._piece_of.get(key)) is None:
            piece = self._add_piece(key, Pattern(*key, may_bundle=self.bundled))
        pattern = self._pieces[piece]
        assert isinstance(pattern, Pattern)
        self.multiply_adds += pattern.multiply_adds
        op = _CONTRACTIONS[type(step)][right in self._in_shared]
        address = self._place(result, pattern.result_size)
        sources = self._in_work[left][0], self._right_address(right)
        self._instructions.append(
            (op, address, *sources, pattern.repeats, piece, pattern.runs_start)
        )

    def _emit(self, step: Emit) -> None:
        key = id(step.entries), step.source.support, step.width
        if key not in self._piece_of:
            columns = step.entries[self._stored_order(step.source)]
            entries = np.full(step.width, -1)
            entries[columns] = np.arange(len(columns))
            self._add_piece(key, entries)
        addresses = self._staging.marginals + step.start, self._in_work[step.source][0], 0
        self._instructions.append((Op.EMIT, *addresses, step.width, self._piece_of[key], 0))
