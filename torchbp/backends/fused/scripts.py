"""Translating stacked plans into the script that the message-passing kernels follow."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from torchbp.backends.base import Arithmetic, Precision
from torchbp.backends.fused.encoding import INSTRUCTION, REGISTERS, Op
from torchbp.backends.fused.memory import CACHE_LINE, slot_dtype
from torchbp.backends.fused.passing_kernel import BATCH, Memory, Script
from torchbp.backends.fused.program import Program, is_small
from torchbp.plan.stencils import Passes, Stencil, Use
from torchbp.plan.steps import Add, Deliver, Emit, Gather, Indicate, Seed, Step

# Slots that hold a tile of clusters pay once a sweep's batches have this many on average.
_TILE_SLOT = 8 * CACHE_LINE
_CLUSTERS_FOR_TILES = 4
_LARGEST_TILES = 2**20
# What an instruction costs beyond its multiply-adds.
_OVERHEAD = 10
_OPS = {
    Use.TABLE: Op.READ_TABLE,
    Use.LOG_TABLE: Op.READ_TABLE,
    Use.CASE_TABLE: Op.GATHER,
    Use.CASE_LOG_TABLE: Op.GATHER_LOGS,
    Use.INDEX: Op.INDICATE,
    Use.RECEIVE: Op.RECEIVE,
    Use.SEND: Op.SEND,
    Use.SET: Op.SET,
    Use.REPORT: Op.REPORT,
}


class _StencilProgram(Program):
    def __init__(self, stencil: Stencil, bundled: bool) -> None:
        self._ports = stencil.ports
        super().__init__(stencil.plan, bundled)

    def _transfer(self, step: Step) -> None:
        if isinstance(step, Add):
            super()._transfer(step)
            return
        if isinstance(step, Seed | Deliver):
            self._differentiate(step)
            return
        assert isinstance(step, Gather | Indicate | Emit)
        operand, number = step[0], step[1]
        use, _, stride = self._ports[number]
        if isinstance(step, Indicate):
            self._read(_OPS[use], operand, number, step.states)
        else:
            self._read(_OPS[use], operand, number, step.entries, stride)

    def _differentiate(self, step: Seed | Deliver) -> None:
        assert step.source is not None
        use, _, stride = self._ports[step.start]
        op = Op.DELIVER if isinstance(step, Deliver) else Op.SEED if step.start else Op.SEED_TOTAL
        source = self._in_work[step.source][0]
        address = self._place(step.result) if isinstance(step, Seed) else source
        places = step.entries[self._stored_order(step.source)]
        piece = self._add_piece((op, step[0]), np.append(places, [use, source]))
        self._instructions.append((op, address, step.start, stride, len(places), piece, 0))

    @property
    def work(self) -> int:
        return self.multiply_adds + _OVERHEAD * len(self._plan.steps)


def suits_tiles(sweep: Passes) -> bool:
    stacked = bool(sweep.count.sum() >= _CLUSTERS_FOR_TILES * len(sweep.count))
    return stacked and all(len(s.ports) < 8 or is_small(s.plan) for s in sweep.stencils)


class Phases:
    """Some `Passes`, of which the first two are a setup and a sweep, laid out in one workspace."""

    def __init__(self, phases: Sequence[Passes], broad: bool) -> None:
        self._phases, self._broad = phases, broad
        self.programs = [[_StencilProgram(s, not broad) for s in p.stencils] for p in phases]
        programs = [program for phase in self.programs for program in phase]
        self.slots = max([program.slots for program in programs], default=REGISTERS)
        self.table_bytes = sum([program.table_bytes for program in programs])
        self.work = [
            phase.multiply_adds([program.work for program in each])
            for phase, each in zip(phases, self.programs, strict=True)
        ]

    def memory(
        self,
        raw: np.ndarray,
        arithmetic: Arithmetic,
        element: type,
        widths: tuple[int, int],
        store_slots: int,
        shared: np.ndarray,
    ) -> Memory:
        """The workspace at the start of `raw`, and the store after it."""
        width, lanes = widths
        work = np.ndarray(self.slots, slot_dtype(arithmetic, element, width), raw)
        registers = np.ndarray((REGISTERS, width // lanes, lanes), element, raw)
        store = np.ndarray(store_slots, slot_dtype(arithmetic, element, lanes), raw, work.nbytes)
        return Memory(work, registers, store, shared)

    def widths(
        self, cases: int, precision: Precision, store_slots: int, room: int
    ) -> tuple[int, int]:
        """The lanes of the workspace and of the store."""
        # Wide arithmetic is rare, and each width of it would be one more kernel to compile.
        itemsize, wide = precision.dtype.itemsize, precision.arithmetic == Arithmetic.WIDE
        tiles_fit = self.slots * _TILE_SLOT <= min(_LARGEST_TILES, room // 2)
        broad = self._broad and tiles_fit and not wide
        lanes = CACHE_LINE // itemsize
        work_bytes = self.slots * (_TILE_SLOT if broad else CACHE_LINE)
        few = cases <= (lanes // 4 if broad else 2) and not wide
        if few or work_bytes + store_slots * CACHE_LINE > room:
            lanes = 1
        return _TILE_SLOT // itemsize if broad else lanes, lanes

    @cached_property
    def script(self) -> Script:
        """All the stencils' instructions and code, one after another."""
        steps, code, batches = [np.zeros(0, INSTRUCTION)], [np.zeros(0, np.int32)], []
        step_count = code_count = address_count = 0
        for phase, programs in zip(self._phases, self.programs, strict=True):
            rows = []
            for stencil, program in zip(phase.stencils, programs, strict=True):
                own = program.tables.instructions.copy()
                own["places"] += code_count
                own["pattern"] += code_count
                span, layout = (step_count, step_count + len(own)), program.layout
                rows.append((*span, layout.total, stencil.sign, 0, 0))
                steps.append(own)
                code.append(program.tables.code)
                step_count, code_count = step_count + len(own), code_count + len(code[-1])
            batches.append(np.array(rows, BATCH)[phase.stencil])
            batches[-1]["first"], batches[-1]["count"] = address_count + phase.first, phase.count
            address_count += len(phase.addresses)
        addresses = np.concatenate([phase.addresses for phase in self._phases])
        return Script(
            np.concatenate(steps),
            np.concatenate(code),
            np.concatenate(batches),
            addresses.astype(np.int32) if addresses.max(initial=0) < 2**31 else addresses,
            len(batches[0]),
            len(batches[0]) + len(batches[1]),
            np.zeros(0),
        )
