"""Running message passing: setup, then all the sweeps in one launch where cases fill the device."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchbp.backends.base import Arithmetic, Inputs, Outputs, Precision, Request, Sweeping
from torchbp.backends.triton.assembly import ROW_BYTES, TERM_BYTES
from torchbp.backends.triton.circuit import Circuit, Constants
from torchbp.backends.triton.launching import Matrices, Program, Workspace, batches, cell_bytes
from torchbp.backends.triton.sharing import Shared, Sharing
from torchbp.backends.triton.stencils import PassingCircuits
from torchbp.backends.triton.steps import size_of
from torchbp.plan.passing import Passing


class Programs:
    """The circuits of one message passing on one device, each assembled on first use."""

    def __init__(self, passing: Passing, circuits: PassingCircuits, device: torch.device) -> None:
        self.circuits, self._device = circuits, device
        self._sharing = Sharing(circuits.common, device)
        self._uniform = torch.from_numpy(passing.messages.uniform()).to(device)
        self._programs: dict[tuple[Any, ...], Program] = {}
        self.setup = Program(circuits.setup, device)

    def of(self, make: Callable[..., Circuit], *arguments: Any) -> Program:
        if (make, arguments) not in self._programs:
            self._programs[make, arguments] = Program(make(*arguments), self._device)
        return self._programs[make, arguments]

    def shared(
        self, tables: Tensor, precision: Precision, damping: float, tolerance: float
    ) -> Shared:
        undamped = 1 - damping
        constants = Constants(damping=damping, undamped=undamped, least_change=tolerance * undamped)
        return self._sharing.shared(tables, precision, constants)

    def set_up(
        self, workspace: Workspace, inputs: Inputs, messages: Tensor | None, logs: bool, span: slice
    ) -> None:
        """`logs` says whether `messages` are logs."""
        if messages is None:
            uniform = self._uniform.to(workspace.cells.dtype)
            messages, logs = uniform.expand(len(inputs.indices), -1), False
        workspace.run(self.of(self.circuits.load_messages, logs), Matrices(given=messages).of(span))
        workspace.run(self.setup, Matrices(inputs.indices, inputs.per_case).of(span))

    def slots(self, *others: Program) -> int:
        """Loading messages as logs takes a cell for each."""
        loading = self.circuits.lasting + len(self._uniform) + 1
        return max(loading, *[program.slots for program in (self.setup, *others)])


class TritonPassing:
    plain_pays = False

    def __init__(self, passing: Passing) -> None:
        self._passing = passing
        self._programs: dict[torch.device, Programs] = {}

    def multiply_adds(self) -> int:
        sweep = self._passing.sweep
        return sweep.multiply_adds([size_of(s.plan).multiply_adds for s in sweep.stencils])

    @cached_property
    def _footprint(self) -> tuple[int, int]:
        return footprint(self._passing)

    def working_bytes(self, request: Request, cases: int = 1) -> tuple[int, int]:
        table_bytes, cells = self._footprint
        return table_bytes + cells * cell_bytes(request.precision), 0

    def run(
        self,
        inputs: Inputs,
        messages: Tensor | None,
        outputs: Outputs,
        request: Request,
        sweeping: Sweeping,
        memory_limit: int,
    ) -> Tensor | None:
        passing, precision, device = self._passing, request.precision, outputs.sure.device
        if device not in self._programs:
            self._programs[device] = Programs(passing, PassingCircuits(passing), device)
        programs, cases = self._programs[device], len(outputs.sure)
        circuits, wide = programs.circuits, precision.arithmetic == Arithmetic.WIDE
        sweep = programs.of(circuits.sweep, range(len(passing.sweep.count)), True)
        report = programs.of(circuits.report, request.log)
        shared = programs.shared(inputs.shared, precision, sweeping.damping, sweeping.tolerance)
        kept = shared.cells.new_empty(cases * sweeping.resumable, passing.message_columns)

        assert outputs.sweeps is not None
        slots, room = programs.slots(sweep, report), memory_limit - self._footprint[0]
        for span, tiles in batches(cases, slots, precision, room, device):
            workspace = Workspace(span.stop - span.start, slots, tiles, shared.cells, shared.sure)
            programs.set_up(workspace, inputs, messages, wide, span)
            workspace.run(sweep, turns=sweeping.most)
            workspace.active.fill_(1)
            workspace.run(report, Matrices(results=outputs.marginals[span]))
            if sweeping.resumable:
                workspace.run(
                    programs.of(circuits.save_messages, wide), Matrices(results=kept[span])
                )
            outputs.log_total[span] = workspace.log_total(shared.log_scale)
            outputs.sure[span], outputs.sweeps[span] = workspace.sure, workspace.sweeps
            del workspace
        return kept if sweeping.resumable else None


def footprint(passing: Passing) -> tuple[int, int]:
    """About the bytes of the circuits' tables and the cells of a case, found without building."""
    phases = passing.setup, passing.sweep, passing.report
    sizes = [[size_of(stencil.plan) for stencil in phase.stencils] for phase in phases]
    cells = [
        phase.multiply_adds([size.cells for size in each])
        for phase, each in zip(phases, sizes, strict=True)
    ]
    columns = passing.state_columns * (1 + passing.overlapping) + passing.index_columns
    columns += 3 * passing.per_case_columns
    terms = sum([size.terms for each in sizes for size in each])
    return TERM_BYTES * terms + ROW_BYTES * (sum(cells) + columns), max(cells) + columns
