"""Running a plan one torch operation at a time."""

import math
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchbp.backends.base import Arithmetic, Inputs, Outputs, Request, least_trusted_total
from torchbp.backends.einsum.arrays import DeviceArrays, OnDevice
from torchbp.backends.einsum.contraction import Contraction
from torchbp.backends.einsum.interpreter import GRAPH_BYTES_PER_STEP, Interpreter
from torchbp.backends.einsum.numbers import LN2, NUMBERS, Plain, Value
from torchbp.backends.einsum.replay import Replays
from torchbp.plan.selection import choices_of
from torchbp.plan.steps import Emit, Gather, Indicate, Leaf, Lookup, Operand, Plan, Select

# On a CPU, more cases at a time than fit in this are no faster.
_MOST_CPU_BYTES = 2**28


class _Selection(NamedTuple):
    """A `Select`'s `Choices`, with a row for each of its two operands."""

    given: list[int]
    strides: np.ndarray  # [given, 2, 1, 1]
    options: np.ndarray  # [2, options, 1]
    product: Contraction


class _Constants(NamedTuple):
    places: dict[bool, np.ndarray]  # Of all the entries read from `shared`, and from `per_case`.
    selections: dict[Operand, _Selection]
    arrays: DeviceArrays  # Those, and the steps' own.


class EinsumExecutable:
    plain_pays = True

    def __init__(self, plan: Plan) -> None:
        self._interpreter = Interpreter(plan)
        # Tied tables are read once.
        self._gathers = {_source(step): step for step in plan.steps if isinstance(step, Gather)}
        for step in plan.steps:
            if isinstance(step, Lookup):
                whole = Gather(Operand((), False), step.start, np.arange(step.size), step.log)
                self._gathers[False, step.start, 0] = whole
        self._plan = plan
        self._chooses = not any(isinstance(step, Emit) for step in plan.steps)
        self._replays = Replays()

    def multiply_adds(self) -> int:
        return self._interpreter.multiply_adds

    def working_bytes(self, cases: int, request: Request, memory_limit: int) -> int:
        per_case = self._interpreter.bytes_per_case(request)
        return per_case * max(1, min(cases, memory_limit // per_case))

    def run(self, inputs: Inputs, outputs: Outputs, request: Request, memory_limit: int) -> bool:
        if outputs.log_total.is_cpu and not request.differentiable:
            memory_limit = min(memory_limit, _MOST_CPU_BYTES)
        length = max(1, memory_limit // self._interpreter.bytes_per_case(request))
        indices = inputs.indices.split(length)
        per_case = (
            [None] * len(indices) if inputs.per_case is None else inputs.per_case.split(length)
        )
        answer, parts = partial(self.answer, request), []
        for observed, own in zip(indices, per_case, strict=True):
            given = [inputs.shared, observed] + ([] if own is None else [own])
            if not request.differentiable:
                size = partial(self._graph_bytes, request, len(observed))
                parts.append(self._replays.run(request, answer, given, size, memory_limit))
            elif len(indices) > 1:
                # The backward pass makes each part's graph again, so one is held at a time.
                parts.append(checkpoint(answer, *given, use_reentrant=False))
            else:
                parts.append(answer(*given))
        for output, pieces in zip(outputs[:3], zip(*parts, strict=True), strict=True):
            output.copy_(pieces[0] if len(pieces) == 1 else torch.cat(pieces))
        return bool(outputs.settled().all())

    def answer(
        self, request: Request, shared: Tensor, indices: Tensor, per_case: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """The first three of `Outputs`. After the first call, nothing here waits for the device."""
        (arithmetic, dtype), device = request.precision, indices.device
        numbers, cases = NUMBERS[arithmetic](dtype, device), len(indices)
        observed, on_device = indices.T.contiguous(), self._constants.arrays.on(device)
        tables = self._read_tables(shared.to(device), per_case, numbers, on_device)
        marginals: dict[int, Tensor] = {}
        choices = self._plan.marginal_columns * self._chooses
        chosen = observed.new_zeros((choices, cases), dtype=torch.int64)

        def read(step: Leaf) -> Value:
            if isinstance(step, Gather):
                return tables[_source(step)]
            if isinstance(step, Indicate):
                column = observed[step.column, : None if step.result.batched else 1]
                return numbers.indicate(column, on_device(step.states))
            offsets = sum(
                observed[c].long().clamp(0, n - 1) * stride for c, n, stride in step.picks
            )
            return numbers.picked(
                tables[False, step.start, 0], on_device(step.entries)[:, None] + offsets
            )

        def select(step: Select, left: Value, right: Value) -> Value:
            given, strides, options, product = self._constants.selections[step.result]
            places = on_device(options).expand(-1, -1, cases)
            for variable, stride in zip(given, on_device(strides), strict=True):
                places = places + chosen[variable] * stride
            pair = numbers.picked(left, places[0]), numbers.picked(right, places[1])
            weights = numbers.contract(product, *pair)
            draw = None if step.draw is None or per_case is None else per_case[:, step.draw]
            option = _choice(numbers.normalised(weights, log=False), draw)
            for variable in reversed(step.result.scope):
                size = self._plan.sizes[variable]
                chosen[variable], option = option % size, option // size
            return weights

        def write(step: Emit, value: Value) -> None:
            shares = numbers.normalised(value, request.log)
            blank = shares.new_full((step.width, shares.shape[1]), -math.inf if request.log else 0)
            marginals[step.start] = blank.index_copy_(0, on_device(step.entries), shares)

        log_total = self._interpreter.run(numbers, read, write, select)
        assert log_total is not None
        log_total, tiny = log_total.expand(cases), torch.finfo(dtype).tiny
        sure = (numbers.floor > tiny).expand(cases)
        if request.bounded and arithmetic != Arithmetic.WIDE:
            ceiling = sum(tables[key].exponent for key in tables if key[0])
            least = least_trusted_total(4 * tiny, self.multiply_adds(), dtype)
            sure = sure | (log_total - ceiling * LN2 > math.log(least))
        columns = [marginals[start].expand(-1, cases) for start in sorted(marginals)]
        flat = torch.cat(columns) if columns else chosen.to(dtype)
        return flat.masked_fill(log_total == -math.inf, math.nan).T, log_total, sure

    def _graph_bytes(self, request: Request, cases: int) -> float:
        kernels = GRAPH_BYTES_PER_STEP * len(self._plan.steps)
        return kernels + self._interpreter.graph_bytes(request, cases)

    @cached_property
    def _constants(self) -> _Constants:
        """Made at the first run, since many plans are only priced."""
        reads: dict[bool, list[np.ndarray]] = {}
        for (batched, start, _), gather in self._gathers.items():
            reads.setdefault(batched, []).append(start + gather.entries)
        places = {batched: np.concatenate(parts) for batched, parts in reads.items()}
        arrays, selections = [*places.values()], {}
        for step in self._plan.steps:
            if isinstance(step, Select):
                selection = selections[step.result] = _selection(step, self._plan)
                arrays += [selection.strides, selection.options]
            elif isinstance(step, Indicate):
                arrays.append(step.states)
            elif isinstance(step, Lookup | Emit):
                arrays.append(step.entries)
        # Of two threads that get here together, the first wins: a graph may use its arrays by now.
        return vars(self).setdefault(
            "_constants", _Constants(places, selections, DeviceArrays(arrays))
        )

    def _read_tables(
        self, shared: Tensor, per_case: Tensor | None, numbers: Plain, on_device: OnDevice
    ) -> dict[tuple[bool, int, int], Value]:
        """One selection and one split for each input, whose gradient then takes linear time."""
        tables = {}
        for batched, places in self._constants.places.items():
            matrix = per_case if batched else shared[None]
            assert matrix is not None
            steps = {key: step for key, step in self._gathers.items() if key[0] == batched}
            rows = matrix.T.index_select(0, on_device(places))
            parts = rows.split([len(step.entries) for step in steps.values()])
            for (key, step), given in zip(steps.items(), parts, strict=True):
                tables[key] = numbers.admit(given, step.log)
        return tables


def _selection(step: Select, plan: Plan) -> _Selection:
    given, options = choices_of(step, plan.sizes)
    return _Selection(
        [variable for variable, _, _ in given],
        np.array([strides for _, *strides in given], np.int64).reshape(-1, 2, 1, 1),
        options.T[..., None],
        Contraction([(len(options), True, True, True)]),
    )


def _source(step: Gather) -> tuple[bool, int, int]:
    return step.result.batched, step.start, id(step.entries)


def _choice(shares: Tensor, draw: Tensor | None) -> Tensor:
    """The largest share, or the last that is not zero and starts at or before the draw."""
    if draw is None:
        return shares.argmax(0)
    reached = (shares > 0) & (shares.cumsum(0) - shares <= draw)
    return (reached * torch.arange(len(shares), device=shares.device)[:, None]).amax(0)
