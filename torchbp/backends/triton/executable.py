"""Running one plan: through a kernel of its own if it is small, or else the table-driven one."""

import math
from functools import cached_property

import torch
from torch import Tensor

from torchbp.backends.base import Arithmetic, Inputs, Outputs, Request, least_trusted_total
from torchbp.backends.triton.circuit import SHARED, Constants
from torchbp.backends.triton.launching import Matrices, Program, Workspace, batches, cell_bytes
from torchbp.backends.triton.plans import PlanCircuits
from torchbp.backends.triton.sharing import Shared, Sharing
from torchbp.backends.triton.steps import size_of
from torchbp.backends.triton.unrolled import Unrolled, suits_unrolling
from torchbp.plan.steps import Gather, Lookup, Plan


class _Compiled:
    def __init__(self, plan: Plan, log: bool, device: torch.device) -> None:
        self.circuits, self._device = PlanCircuits(plan, log), device
        self.sharing = Sharing(self.circuits.common, device)

    @cached_property
    def program(self) -> Program:
        return Program(self.circuits.circuit, self._device)

    @cached_property
    def unrolled(self) -> Unrolled:
        return Unrolled(self.circuits.circuit)


class TritonExecutable:
    def __init__(self, plan: Plan) -> None:
        self._plan, size = plan, size_of(plan)
        columns = plan.index_columns + plan.per_case_columns + plan.marginal_columns
        # Each table is read, and then scaled.
        read = {step.start: step.size for step in plan.steps if isinstance(step, Lookup)}
        tables = sum([len(step.entries) for step in plan.steps if isinstance(step, Gather)])
        columns += plan.gradient_columns + 2 * (tables + sum(read.values()))
        self._size = size._replace(cells=size.cells + columns)
        # The table-driven kernel always watches for underflow, which costs it next to nothing.
        self.plain_pays = suits_unrolling(self._size, math.inf, guarded=False)
        self._compiled: dict[tuple[bool, torch.device], _Compiled] = {}

    def multiply_adds(self) -> int:
        return self._size.multiply_adds

    def working_bytes(self, cases: int, request: Request, memory_limit: int) -> int:
        tables, per_case = self._size.table_bytes, self._size.cells * cell_bytes(request.precision)
        if max(self._size.cells, self._size.terms) >= -SHARED:
            # Addresses have 32 bits, so such a plan fits nowhere, and is sliced.
            return max(tables + per_case, 2 * memory_limit)
        return tables + per_case * max(1, min(cases, (memory_limit - tables) // per_case))

    def run(self, inputs: Inputs, outputs: Outputs, request: Request, memory_limit: int) -> bool:
        precision, device = request.precision, outputs.sure.device
        if (request.log, device) not in self._compiled:
            self._compiled[request.log, device] = _Compiled(self._plan, request.log, device)
        compiled, cases = self._compiled[request.log, device], len(outputs.sure)
        row = inputs.indices[:1] if compiled.circuits.shares_evidence else None
        shared = compiled.sharing.shared(inputs.shared, precision, self._constants(request), row)
        matrices = Matrices(inputs.indices, inputs.per_case, outputs.marginals)

        guarded = precision.arithmetic == Arithmetic.SCALED
        if precision.arithmetic != Arithmetic.WIDE and suits_unrolling(self._size, cases, guarded):
            compiled.unrolled.run(shared, matrices, outputs, guarded)
        else:
            room = memory_limit - self._size.table_bytes
            self._run_program(compiled.program, shared, matrices, outputs, request, room)
        return bool(outputs.settled().all())

    def _constants(self, request: Request) -> Constants:
        if not request.bounded:
            return Constants()
        dtype = request.precision.dtype
        least = least_trusted_total(4 * torch.finfo(dtype).tiny, self._size.multiply_adds, dtype)
        return Constants(least_trusted=least)

    def _run_program(
        self,
        program: Program,
        shared: Shared,
        matrices: Matrices,
        outputs: Outputs,
        request: Request,
        room: int,
    ) -> None:
        cases, device, sums = len(outputs.sure), outputs.sure.device, list[Tensor]()
        for span, tiles in batches(cases, program.slots, request.precision, room, device):
            count = span.stop - span.start
            workspace = Workspace(count, program.slots, tiles, shared.cells, shared.sure)
            some = matrices.of(span)
            sums.append(workspace.run(program, some, collects=self._plan.gradient_columns))
            outputs.log_total[span] = workspace.log_total(shared.log_scale)
            outputs.sure[span] = workspace.sure
            del workspace
        if outputs.gradient is not None:
            outputs.gradient.copy_(sum(sums[1:], sums[0]))
