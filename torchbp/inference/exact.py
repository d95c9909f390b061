"""What the exact engines share: each query is one plan over a clique tree."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from torchbp.errors import EvidenceError
from torchbp.graphs.elimination import Scope
from torchbp.inference.assignment import Assignment
from torchbp.inference.call import Call, parse_variables
from torchbp.inference.conditioning import conditioned_answer, is_dear
from torchbp.inference.engine import Answer, Engine, Snapshot
from torchbp.inference.evaluation import Evaluation
from torchbp.inference.job import Job
from torchbp.inference.levelling import solve_levelled
from torchbp.inference.planner import Planner, Shape, Task, expected_cases
from torchbp.inference.results import Explanation
from torchbp.inference.transfer import to_device

# With this many samples of each case, one upward pass for each is cheaper than one for each sample.
_SAMPLES_WORTH_A_CALL = 2048


class ExactEngine(Engine):
    @torch.no_grad()
    def marginal_map(
        self, variables: Iterable[str], evidence: Any = None, **given: Any
    ) -> Assignment:
        """The most probable states of `variables` together, with all the others summed out."""
        call = self._call(evidence, given)
        positions = parse_variables(variables, self.model, "marginal_map")
        return self._assignment(call, positions, self._most_probable(call, positions))

    @torch.no_grad()
    def sample(
        self,
        count: int,
        evidence: Any = None,
        generator: torch.Generator | None = None,
        **given: Any,
    ) -> Tensor:
        """`[count, cases, variables]`: state indices drawn exactly from each case's posterior."""
        if not isinstance(count, Integral) or count < 0:
            raise EvidenceError(f"sample takes a number of samples first, not {count!r}.")
        if not isinstance(generator, torch.Generator | None):
            raise EvidenceError(f"generator must be a torch.Generator, not {generator!r}.")
        call = self._call(evidence, given)
        call.generator, snapshot = generator, self._snapshot(call)

        def draw(samples: Call, same_evidence: bool) -> Answer:
            job = self._job(samples, snapshot, snapshot.structure.all_targets, "draw", self.dtype)
            return _solve(job.reshaped(same_evidence=same_evidence))

        if call.cases is None:
            call.widen("the samples", int(count))
            states, log_total, *_ = draw(call, same_evidence=True)
            if count and log_total[0] == -math.inf:
                raise call.impossible()
            return states
        indices = to_device(call.checked_indices(0, call.rows), self.device)
        cases = torch.arange(call.rows, device=indices.device)
        if count >= _SAMPLES_WORTH_A_CALL and call.rows:
            alone = [
                call.taken(case.expand(count), row.expand(count, -1))
                for case, row in zip(cases, indices, strict=True)
            ]
            return torch.stack([draw(samples, same_evidence=True).flat for samples in alone], 1)
        repeated = indices.expand(count, -1, -1).flatten(0, 1)
        states = draw(call.taken(cases.repeat(count), repeated), same_evidence=False).flat
        return states.view(count, call.rows, states.shape[1])

    def _order(self) -> Sequence[int] | None:
        """An elimination order to follow in place of a search."""
        return None

    def _infer(
        self,
        call: Call,
        snapshot: Snapshot,
        targets: tuple[Scope, ...],
        log: bool,
        dtype: torch.dtype,
    ) -> Answer:
        return _solve(self._job(call, snapshot, targets, "sum", dtype, log))

    def _most_probable(self, call: Call, variables: tuple[int, ...]) -> Answer:
        snapshot = self._snapshot(call)
        everything = variables == snapshot.structure.everything
        targets = snapshot.structure.all_targets if everything else tuple(zip(variables))
        return _solve(self._job(call, snapshot, targets, "max", self.dtype))

    def _explain(
        self,
        call: Call,
        snapshot: Snapshot,
        observed: tuple[int, ...],
        targets: tuple[Scope, ...],
        cases: int,
    ) -> Explanation:
        job = self._job(call, snapshot, targets, "sum", self.dtype)
        shape = job.shape._replace(observed=observed, expected_cases=expected_cases(cases))
        return Evaluation(job, job.planner.prepared(shape)).explanation(cases)

    def _job(
        self,
        call: Call,
        snapshot: Snapshot,
        targets: tuple[Scope, ...],
        task: Task,
        dtype: torch.dtype,
        log: bool = False,
    ) -> Job:
        planner = self._cached(
            "planner", snapshot, lambda: Planner(snapshot.structure, self._order())
        )
        watched = snapshot.differentiable and snapshot.backend == "einsum"
        effort = expected_cases(call.rows)
        shape = Shape(
            snapshot.backend, call.observed(targets), targets, call.roles, effort, task, watched
        )
        return Job(planner, call, snapshot, self._options(dtype), shape, log)


def _solve(job: Job) -> Answer:
    def solve(call: Call, snapshot: Snapshot, dtype: torch.dtype) -> Answer:
        if call is job.call:
            return _evaluate(job)
        options = job.options._replace(dtype=dtype)
        return _evaluate(job._replace(call=call, snapshot=snapshot, options=options))

    compares = bool(job.shape.targets)
    return solve_levelled(solve, job.call, job.snapshot, job.options.dtype, compares)


def _evaluate(job: Job) -> Answer:
    general = job.planner.general(job.shape, job.call.rows)
    evaluation = Evaluation(job, general)
    if general and not evaluation.fits:
        evaluation = Evaluation(job)
    hard = not evaluation.fits or is_dear(job, evaluation.prepared)
    if hard and job.call.rows and not job.snapshot.differentiable:
        return conditioned_answer(evaluation)
    return evaluation.answer()
