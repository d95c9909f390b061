"""Taking a plan through its steps, and counting the memory that this needs."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchbp.backends.base import Arithmetic, Request
from torchbp.backends.einsum.contraction import MOST_TERMS_WITHOUT_CUBLAS, Contraction
from torchbp.backends.einsum.numbers import Plain, Value
from torchbp.plan.steps import (
    Contract,
    Deliver,
    Emit,
    Leaf,
    Maximise,
    Operand,
    Plan,
    Select,
    axes_of,
    spent_operands,
)

# Wide arithmetic holds every term of a product, with its exponent, several times over.
_WIDE_COPIES = 6
# Beside its entries, an operand has an exponent and a low.
_HEADER = 3
# Allowed in a CUDA graph for the few kernels of each step.
GRAPH_BYTES_PER_STEP = 2**13


class Interpreter:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._spent = spent_operands(plan.steps, kept={plan.total})
        contraction_of = cache(Contraction)
        self._contractions = {
            step.result: contraction_of(axes_of(step, plan.sizes), isinstance(step, Maximise))
            for step in plan.steps
            if isinstance(step, Contract)
        }
        self.multiply_adds = sum(each.terms for each in self._contractions.values())

        held = 2 * (plan.per_case_columns + plan.marginal_columns) + plan.index_columns
        self._linear_entries = self._wide_entries = self._recorded_entries = held
        for step, spent in zip(plan.steps, self._spent, strict=True):
            if isinstance(step, Contract):
                contraction = self._contractions[step.result]
                self._linear_entries = max(self._linear_entries, held + contraction.temporaries)
                wide = 2 * held + _WIDE_COPIES * contraction.terms
                self._wide_entries = max(self._wide_entries, wide)
                self._recorded_entries += contraction.temporaries
            if not isinstance(step, Emit | Deliver):
                held += plan.size(step.result.scope) + _HEADER
            held -= sum([plan.size(operand.scope) + _HEADER for operand in spent])

    def bytes_per_case(self, request: Request) -> int:
        wide = request.precision.arithmetic == Arithmetic.WIDE
        entries = self._wide_entries if wide else self._linear_entries
        if request.differentiable:
            entries += self._recorded_entries * (_WIDE_COPIES if wide else 1)
        return request.precision.dtype.itemsize * (entries + 1)

    def graph_bytes(self, request: Request, cases: int) -> float:
        """The working memory of a CUDA graph; infinite where it would have to call cuBLAS."""
        terms = [each.terms for each in self._contractions.values() if each.by_matmul]
        if (largest := cases * max(terms, default=0)) > MOST_TERMS_WITHOUT_CUBLAS:
            return math.inf
        return cases * self.bytes_per_case(request) + largest * request.precision.dtype.itemsize

    def run(
        self,
        numbers: Plain,
        read: Callable[[Any], Value],
        write: Callable[[Emit, Value], None],
        select: Callable[[Select, Value, Value], Value] | None = None,
    ) -> Tensor | None:
        """Returns the log of the total, in float64, if the plan has one."""
        values: dict[Operand, Value] = {}
        with torch.autocast(numbers.floor.device.type, enabled=False):
            for step, spent in zip(self._plan.steps, self._spent, strict=True):
                if isinstance(step, Contract):
                    left, right = values[step.left], values[step.right]
                    values[step.result] = numbers.contract(
                        self._contractions[step.result], left, right
                    )
                elif isinstance(step, Emit):
                    write(step, values[step.source])
                elif isinstance(step, Select) and select:
                    values[step.result] = select(step, values[step.left], values[step.right])
                else:
                    assert isinstance(step, Leaf), "Autograd takes the place of gradient plans."
                    values[step.result] = read(step)
                for operand in spent:
                    del values[operand]
        return None if self._plan.total is None else numbers.log(values[self._plan.total])[0]
