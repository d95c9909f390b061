"""Message passing in plain torch: one run of a stencil serves all its clusters and cases."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbp.backends.base import Arithmetic, Inputs, Outputs, Request, Sweeping
from torchbp.backends.einsum.arrays import DeviceArrays
from torchbp.backends.einsum.interpreter import GRAPH_BYTES_PER_STEP, Interpreter
from torchbp.backends.einsum.numbers import LN2, NUMBERS, Value, Wide, wide_sum
from torchbp.backends.einsum.replay import Replays
from torchbp.plan.passing import Passing
from torchbp.plan.stencils import Passes, Stencil, Use
from torchbp.plan.steps import Emit, Gather, Indicate

# The state, the copy from before a sweep, and the new messages of a stage.
_STATE_COPIES = 4


class _Found(NamedTuple):
    """What one phase leaves. The last axis of each is the cases."""

    written: Tensor  # The state; or, after the report, the marginals.
    sure: Tensor
    change: Tensor
    log_total: Tensor


class EinsumPassing:
    plain_pays = False

    def __init__(self, passing: Passing) -> None:
        self.passing = passing
        phases = passing.setup, passing.sweep, passing.report
        self.interpreters = {
            s.plan: Interpreter(s.plan) for phase in phases for s in phase.stencils
        }
        steps = [step for plan in self.interpreters for step in plan.steps]
        self.arrays = DeviceArrays(
            [phase.addresses for phase in phases]
            + [step.states for step in steps if isinstance(step, Indicate)]
            + [step.entries for step in steps if isinstance(step, Gather | Emit)]
        )
        self._uniform: dict[torch.device, Tensor] = {}
        self._replays = Replays()

    def multiply_adds(self) -> int:
        sweep = self.passing.sweep
        return sweep.multiply_adds(
            [self.interpreters[s.plan].multiply_adds for s in sweep.stencils]
        )

    def working_bytes(self, request: Request, cases: int = 1) -> tuple[int, int]:
        passing, largest = self.passing, 0.0
        for phase in passing.setup, passing.sweep, passing.report:
            each = [self.interpreters[s.plan].bytes_per_case(request) for s in phase.stencils]
            largest = max(
                largest, (np.array(each, float)[phase.stencil] * phase.count).max(initial=0)
            )
        parts = 2 if request.precision.arithmetic == Arithmetic.WIDE else 1
        columns = _STATE_COPIES * parts * passing.state_columns + passing.marginal_columns
        per_case = int(largest) + request.precision.dtype.itemsize * columns
        return per_case, per_case

    def run(
        self,
        inputs: Inputs,
        messages: Tensor | None,
        outputs: Outputs,
        request: Request,
        sweeping: Sweeping,
        memory_limit: int,
    ) -> Tensor | None:
        passing, indices = self.passing, inputs.indices
        fixed = [inputs.shared.to(indices.device), indices]
        fixed += [] if inputs.per_case is None else [inputs.per_case]

        def go_through(passes: Passes, state: Tensor) -> _Found:
            def work(*given: Tensor) -> _Found:
                return _Phase(self, passes, request, sweeping, *given).run()

            if request.differentiable:
                return work(state, *fixed)
            key = id(passes), request, sweeping.damping, sweeping.tolerance > 0
            size = partial(self._graph_bytes, passes, request, state)
            return _Found(*self._replays.run(key, work, [state, *fixed], size, memory_limit))

        state, sure, _, evidence_scale = go_through(
            passing.setup, self._start(indices, messages, request)
        )
        active, sweeps = sure, torch.zeros_like(sure, dtype=torch.int64)
        converged = torch.zeros_like(active)
        for _ in range(sweeping.most):
            swept = go_through(passing.sweep, state)
            state, sure = swept.written.where(active, state), swept.sure.where(active, sure)
            sweeps = sweeps + active
            converged = converged | active & (
                swept.change < sweeping.tolerance * (1 - sweeping.damping)
            )
            active = ~converged & sure
            if sweeping.tolerance and not active.any():
                break
        report = go_through(passing.report, state)

        assert outputs.sweeps is not None
        outputs.marginals.copy_(report.written.T)
        log_total = evidence_scale + report.log_total
        outputs.log_total.copy_(log_total.where(log_total.isfinite(), -math.inf))
        outputs.sure.copy_(sure & report.sure)
        outputs.sweeps.copy_(sweeps.where(converged, -sweeps))
        return state[:, : passing.message_columns].flatten(0, 1).T if sweeping.resumable else None

    def _start(self, indices: Tensor, messages: Tensor | None, request: Request) -> Tensor:
        """The state before the evidence is set up."""
        passing, device, cases = self.passing, indices.device, len(indices)
        wide, dtype = request.precision.arithmetic == Arithmetic.WIDE, request.precision.dtype
        if messages is None:
            if device not in self._uniform:
                self._uniform[device] = torch.from_numpy(passing.messages.uniform()).to(device)
            uniform = self._uniform[device].to(dtype)
            messages = (uniform.log() if wide else uniform).expand(cases, -1)
        if wide and messages.shape[1] == passing.message_columns:
            messages = torch.cat(Wide(dtype, device).admit(messages, log=True)[:2], 1)
        sent = messages.T.unflatten(0, (1 + wide, passing.message_columns))
        # One spare row keeps the state from being empty.
        evidence = passing.state_columns - passing.message_columns + 1
        return torch.cat([sent, sent.new_zeros(len(sent), evidence, cases)], 1)

    def _graph_bytes(self, passes: Passes, request: Request, state: Tensor) -> float:
        cases, steps, largest = state.shape[-1], 0, 0.0
        for number, stencil in enumerate(passes.stencils):
            counts, interpreter = (
                passes.count[passes.stencil == number],
                self.interpreters[stencil.plan],
            )
            steps += len(counts) * len(stencil.plan.steps)
            largest = max(
                largest, interpreter.graph_bytes(request, cases * int(counts.max(initial=0)))
            )
        marginals = cases * self.passing.marginal_columns * state.itemsize
        return GRAPH_BYTES_PER_STEP * steps + largest + max(state.nbytes, marginals)


class _Phase:
    """The setup, one sweep or the report. It changes no input, and never waits for the device.

    Matrices are `[columns, cases]`, and a stencil's operands `[entries, clusters, cases]`. The
    state is a stack of one matrix; or in wide arithmetic two, of entries and of exponents.
    """

    def __init__(
        self,
        owner: EinsumPassing,
        passes: Passes,
        request: Request,
        sweeping: Sweeping,
        state: Tensor,
        shared: Tensor,
        indices: Tensor,
        per_case: Tensor | None = None,
    ) -> None:
        self._owner, self._passes, self._request = owner, passes, request
        self._damping, self._judged = sweeping.damping, sweeping.tolerance > 0
        passing, device, cases = owner.passing, indices.device, len(indices)
        arithmetic, dtype = request.precision
        self._wide = arithmetic == Arithmetic.WIDE
        self._numbers = partial(NUMBERS[arithmetic], dtype, device)
        self._on_device = owner.arrays.on(device)
        self._indices, self._shared = indices.T, shared[:, None]
        self._per_case = None if per_case is None else per_case.T

        self._reports = passes is passing.report
        self.state = state if self._reports else state.clone()
        self._source = state if passes is passing.sweep and passing.overlapping else self.state
        self.marginals = state.new_zeros(passing.marginal_columns * self._reports, cases)
        self.log_total = torch.zeros(cases, dtype=torch.float64, device=device)
        self.sure = torch.ones(cases, dtype=torch.bool, device=device)
        self.change = self.log_total.to(dtype)

    def run(self) -> _Found:
        for stencil, addresses in self._batches(self._passes):
            self._run_stencil(stencil, addresses, self._source)
        written = self.marginals if self._reports else self.state
        return _Found(written, self.sure, self.change, self.log_total)

    def _batches(self, passes: Passes) -> Iterator[tuple[Stencil, Tensor]]:
        addresses = self._on_device(passes.addresses)
        for number, first, count in zip(passes.stencil, passes.first, passes.count, strict=True):
            stencil = passes.stencils[number]
            yield stencil, addresses[first : first + count * len(stencil.ports)].view(-1, count)

    def _run_stencil(self, stencil: Stencil, addresses: Tensor, source: Tensor) -> None:
        numbers, tiny = self._numbers(), torch.finfo(self.state.dtype).tiny
        # Derivatives grow as values shrink, and need room to do so.
        tiny = math.sqrt(tiny) if self._request.differentiable else tiny

        def rows(step: Gather | Emit, ports_back: int = 0) -> Tensor:
            steps = self._on_device(step.entries) * stencil.ports[step.start].stride
            return addresses[step.start - ports_back] + steps[:, None]

        def read(step: Gather | Indicate) -> Value:
            if isinstance(step, Indicate):
                return numbers.indicate(
                    self._indices[addresses[step.column]], self._on_device(step.states)
                )
            use = stencil.ports[step.start].use
            if use == Use.RECEIVE:
                held = source[:, rows(step)]
                return Value(held[0], held[1].detach()) if self._wide else numbers.received(held[0])
            matrix = self._shared if use in (Use.TABLE, Use.LOG_TABLE) else self._per_case
            assert matrix is not None
            return numbers.admit(matrix[rows(step)], step.log)

        def write(step: Emit, value: Value) -> None:
            use, places = stencil.ports[step.start].use, rows(step)
            if use == Use.REPORT:
                self.marginals[places] = numbers.normalised(value, self._request.log)
                return
            damping = self._damping if use == Use.SEND else 0
            if isinstance(numbers, Wide):
                new = torch.stack(numbers.shares(value)[:2])
            else:
                new = numbers.normalised(value, log=False)[None]
            new = _damped(new, self.state[:, places], damping) if damping else new
            if use == Use.SEND and self._judged:
                old, back = self.state[:, places], source[:, rows(step, 1)]
                change = _change(_one_part(new), _one_part(old), _one_part(back), self._wide)
                self.change = self.change.fmax(change.amax(0))
            self.state[:, places] = new

        log_total = self._owner.interpreters[stencil.plan].run(numbers, read, write)
        if log_total is not None:
            self.log_total = self.log_total + stencil.sign * log_total.sum(0)
        floor = numbers.floor.expand(addresses.shape[1], len(self.sure)).amin(0)
        self.sure = self.sure & (floor * (1 - self._damping) > tiny)


def _one_part(held: Tensor) -> Tensor:
    """Some of a state as weights, or as logs if it is wide."""
    held = held.detach()
    return held[0] if len(held) == 1 else held[0].log() + held[1] * LN2


def _change(new: Tensor, old: Tensor, back: Tensor, logs: bool) -> Tensor:
    """As `Sweeping` defines it, given the message that comes back."""
    larger, smaller = new.maximum(old), new.minimum(old)
    if logs:
        share = -(smaller - larger).nan_to_num(0).expm1()
        return (share * larger.exp().fmax((larger + back).softmax(0))).amax(0)
    gaps = larger - smaller
    return gaps.amax(0).fmax((gaps * back).amax(0) / (larger * back).sum(0))


def _damped(new: Tensor, old: Tensor, damping: float) -> Tensor:
    """A mixture of two parts of states that keeps the new one's zeros, and their derivatives."""
    new = new.expand_as(old)
    if len(new) == 1:
        mixed = torch.lerp(new, old, damping)
    else:
        entries = torch.stack([new[0] * (1 - damping), old[0] * damping])
        exponents = torch.stack([new[1], old[1]]).detach()
        mixed = torch.stack(wide_sum(Value(entries, exponents))[:2])
    return new.where(new[0] == 0, mixed)
