"""What is timed, and how each answer is checked against `einsum` in float64 on the CPU.

A batch repeats a few distinct cases, so the right answer is known for every row of any batch.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

import torchbp as tb
from benchmarks.workloads import draw_cases

# A prime, so that a block of rows in the wrong place shows.
DISTINCT_CASES = 251
_REFERENCE_MULTIPLY_ADDS = 10**9
_REFERENCE = {"backend": "einsum", "dtype": torch.float64, "device": "cpu"}


class Task:
    """One network's task, on the engine that `options` describe."""

    passes = 1  # Over the cases, in one call.

    def __init__(self, network: tb.BayesianNetwork, **options: Any) -> None:
        self.network, self.options = network, options
        most_states = max(map(len, network.states.values()))
        self.distinct = draw_cases(network, DISTINCT_CASES).to(
            torch.int8 if most_states < 128 else torch.int32
        )

    def batch(self, count: int) -> Tensor:
        return self.distinct.to(self.options["device"]).repeat(-(-count // DISTINCT_CASES), 1)[
            :count
        ]

    def least_bytes(self) -> int:
        """What any method must read and write for one case in one pass."""
        return self.distinct[0].nbytes + self._result_bytes()

    def __call__(self, cases: Tensor) -> Any:
        raise NotImplementedError

    def is_right(self, result: Any, count: int) -> bool:
        raise NotImplementedError

    def _result_bytes(self) -> int:
        return 0

    def _weighted(self, count: int) -> tuple[Tensor, Tensor]:
        """The distinct cases of a batch, and how often each is in it."""
        whole, rest = divmod(count, DISTINCT_CASES)
        weights = whole + (torch.arange(DISTINCT_CASES) < rest).double()
        return self.distinct[:count], weights[:count]


class Query(Task):
    """Has a row of results for each case."""

    def __init__(self, network: tb.BayesianNetwork, **options: Any) -> None:
        super().__init__(network, **options)
        self._engine = self._make_engine(dtype=torch.float32, **options)
        self._reference = self._make_engine(**_REFERENCE)

    def __call__(self, cases: Tensor) -> Any:
        return self._ask(self._engine, cases)

    def is_right(self, result: Any, count: int) -> bool:
        return _rows_match(self._numbers(result), self._expected, count)

    @cached_property
    def _expected(self) -> Tensor:
        affordable = _REFERENCE_MULTIPLY_ADDS // self._reference.explain().multiply_adds
        return self._numbers(self._ask(self._reference, self.distinct[: max(3, affordable)]))

    def _make_engine(self, **options: Any) -> Any:
        return tb.CliqueTreeBP(self.network, **options)

    def _ask(self, engine: Any, cases: Tensor) -> Any:
        raise NotImplementedError

    def _numbers(self, result: Any) -> Tensor:
        return result


class Marginals(Query):
    def _ask(self, engine: Any, cases: Tensor) -> Tensor:
        return engine.marginals(cases).flat

    def _result_bytes(self) -> int:
        return 4 * (1 + sum(map(len, self.network.states.values())))


class LogEvidence(Query):
    def _ask(self, engine: Any, cases: Tensor) -> Tensor:
        return engine.log_evidence(cases)

    def _result_bytes(self) -> int:
        return 4


class MostProbable(Query):
    def is_right(self, result: tb.Assignment, count: int) -> bool:
        """Of two assignments that tie either is right, so they are judged by their scores."""
        checked = min(count, len(self._expected))
        states, observed = result.indices[:checked].cpu(), self.distinct[:checked]
        return (
            super().is_right(result, count)
            and bool(((states == observed) | (observed < 0)).all())
            and _rows_match(self._reference.log_evidence(states), self._expected, checked)
        )

    def _ask(self, engine: Any, cases: Tensor) -> tb.Assignment:
        return engine.mpe(cases)

    def _numbers(self, result: tb.Assignment) -> Tensor:
        return result.log_prob

    def _result_bytes(self) -> int:
        return 4 + 8 * len(self.network.variables)


class Loopy(Marginals):
    """Ten parallel sweeps of the Bethe graph, with a damping of 0.5."""

    def _make_engine(self, **options: Any) -> tb.LoopyBP:
        return tb.LoopyBP(self.network, "bethe", "parallel", 0.5, max_iter=10, tol=0, **options)


class TrainingStep(Task):
    """The mean log-probability, its gradient for every table, and an update."""

    def __init__(self, network: tb.BayesianNetwork, **options: Any) -> None:
        super().__init__(network, **options)
        self._layer = tb.nn.BeliefLayer(network, dtype=torch.float32, **options)
        self._reference = tb.nn.BeliefLayer(network, **_REFERENCE)

    def __call__(self, cases: Tensor) -> Tensor:
        (gradient,) = torch.autograd.grad(self._layer.log_prob(cases).mean(), self._layer.logits)
        # A rate of zero costs the same, and keeps the right answer known.
        self._layer.logits.detach().add_(gradient, alpha=0)
        return gradient

    def is_right(self, result: Tensor, count: int) -> bool:
        cases, weights = self._weighted(count)
        mean = self._reference.log_prob(cases) @ weights / count
        (expected,) = torch.autograd.grad(mean, self._reference.logits)
        return bool((result.cpu() - expected).abs().max() <= 1e-6 + 1e-3 * expected.abs().max())


class EM(Task):
    """A whole call of `fit`, in float64 and with its planning."""

    passes = 5

    def __call__(self, cases: Tensor) -> Tensor:
        return self._fit(cases, **self.options)

    def is_right(self, result: Tensor, count: int) -> bool:
        cases, weights = self._weighted(count)
        return torch.allclose(result, self._fit(cases, weights=weights, **_REFERENCE), 0, 1e-7)

    def _fit(self, cases: Tensor, **options: Any) -> Tensor:
        fixed = {"prior": 1e-3, "max_iter": self.passes, "tol": 0, "restarts": 0, "progress": False}
        tables = tb.fit(self.network, cases, **fixed, **options).model.tables
        return torch.cat([table.flatten() for table in tables.values()]).cpu()


TASKS = {
    "marginals": Marginals,
    "log-evidence": LogEvidence,
    "mpe": MostProbable,
    "training-step": TrainingStep,
    "em": EM,
    "loopy": Loopy,
}


def _rows_match(found: Tensor, expected: Tensor, count: int) -> bool:
    """Whether each repeat of the distinct cases begins with the rows `expected`."""
    whole = count - count % DISTINCT_CASES
    seen = [found[whole:]]
    if whole:
        # Two extremes over the repeats stand for them all, and take no copy of a huge result.
        seen += found[:whole].unflatten(0, (-1, DISTINCT_CASES)).aminmax(dim=0)
    return len(found) == count and all(
        torch.allclose(rows[: len(expected)].cpu().double(), expected[: len(rows)], 1e-5, 1e-5)
        for rows in seen
    )
