"""Gathering plans that cut variables out of a dear one, as the time spent on it repays them.

Evidence rules out states, through structural zeros even those of unobserved variables.
`counts` is `[cases, variables]`: how many it leaves each variable.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from torchbp.inference.evaluation import Evaluation
from torchbp.inference.job import Job
from torchbp.inference.planner import BLOCK, Prepared, blocks
from torchbp.inference.prices import LEAST_SAVING_BY_VARIABLE, Proposal, Tariff, run_price
from torchbp.plan.narrowing import Constraints, PossibleStates

# The price of narrowing by one nonzero entry of a table.
_ENTRY_PRICE = 300
# A cut plan is searched as if it were to do this much work in all, which takes about as long as
# making this many ordinary plans.
_SEARCHED_WORK, _SEARCH_PRICE = 2**32, 12
# The share of the time that a new plan must promise to save.
_LEAST_SAVING = 0.07
# Slices fill lanes that one case leaves empty, and so can take more memory than the whole. Past
# this much, filling it takes longer than they save.
_FEW_BYTES = 2**28
_MOST_PLANS = 12
_RECENT_CASES = 256


class Cuts:
    """A plan, and others that cut more.

    Threads may share it: the list of plans is replaced and never edited, and all else that changes
    bears only on speed. It keeps no job, so that an engine's workspaces are freed with the engine.
    """

    def __init__(self, job: Job, first: Prepared) -> None:
        self._first, self._plans, self._tried = first, [first], {first.shape.cut}
        self._constraints: Constraints | None = None
        self._spent = 0.0  # Since the last plan that helped.
        self._next_look = 0.0
        self._recent_counts = np.zeros((0, len(job.snapshot.structure.everything)))
        self.large_logs = not job.snapshot.structure.conditional
        """Whether the log totals are likely too large to weigh slices by in float32."""

    def constraints(self, job: Job) -> Constraints:
        if self._constraints is None:
            query = job.planner.query(self._first.shape)
            masks = [table.nonzero for table in query.tables if table.nonzero is not None]
            affordable = _ENTRY_PRICE * sum(map(np.count_nonzero, masks)) <= self._first.work
            self._constraints = Constraints(query.sizes, query.tables if affordable else ())
        return self._constraints

    def may_help(self, job: Job) -> bool:
        """If not, the call counts as answered by the first plan."""
        spent = self._spent + run_price(self._first, self._first.work) * blocks(job.call.rows)
        if len(self._plans) > 1 or self._is_time_to_look(job, spent):
            return True
        self._spent = spent
        return False

    # The slices of a plan that was made for quite other evidence may be past counting.
    @np.errstate(over="ignore")
    def groups(self, job: Job, possible: PossibleStates) -> list[tuple[np.ndarray, Prepared]]:
        """The rows that each plan is to answer."""
        groups, bill = self._assign(job, possible)
        self._spent += bill
        if possible.cases > BLOCK and not self._is_time_to_look(job, self._spent):
            return groups
        sample = np.arange(0, possible.cases, -(-possible.cases // _RECENT_CASES))
        counts = _counts(job, possible, job.snapshot.structure.everything, sample)
        self._recent_counts = np.concatenate([counts, self._recent_counts])[:_RECENT_CASES]
        while self._is_time_to_look(job, self._spent):
            # A plan for this call's own pattern of evidence may never be used again.
            if self._add_plan(job, counts if _repays(job, bill) else self._recent_counts):
                groups, bill = self._assign(job, possible)
                self._spent, self._next_look = bill, 0
            else:
                self._next_look = 2 * self._spent
        return groups

    def _is_time_to_look(self, job: Job, spent: float) -> bool:
        return spent >= self._next_look and _repays(job, spent)

    def _tariff(self, job: Job) -> Tariff:
        narrow = job.options.dtype == torch.float32 and not self._first.needs_float64
        return Tariff(job.call.rows, widens=narrow and self.large_logs)

    def _assign(
        self, job: Job, possible: PossibleStates
    ) -> tuple[list[tuple[np.ndarray, Prepared]], float]:
        """The rows for each of the present plans, and the price of all."""
        plans, rows = self._plans, np.arange(possible.cases)
        open_cuts = [sorted(plan.shape.cut - possible.always) for plan in plans]
        slices = np.stack([_counts(job, possible, cut, rows).prod(1) for cut in open_cuts], 1)
        choices, bill = self._tariff(job).assign(plans, slices)
        return [(rows[choices == choice], plans[choice]) for choice in np.unique(choices)], bill

    def _add_plan(self, job: Job, counts: np.ndarray) -> bool:
        """Whether some proposal, once planned, turned out to help these cases."""
        tariff, (first, *others) = self._tariff(job), self._plans
        dropped, kept = others[: 2 - _MOST_PLANS], others[2 - _MOST_PLANS :]
        bills = tariff.bills([first, *others], counts)
        most_bytes = max(Evaluation(job, first).explanation(job.call.rows).peak_bytes, _FEW_BYTES)
        for cut, work, _ in self._proposals(job, counts, bills):
            self._tried.add(cut)
            cases = 4 ** max(3, int(math.log(_SEARCHED_WORK / (work + 1), 4)))
            cutting = job._replace(shape=first.shape).cutting(cut)
            evaluation = Evaluation(cutting.reshaped(expected_cases=cases))
            if evaluation.fits and evaluation.explanation(BLOCK).peak_bytes <= most_bytes:
                plans = [first, *kept, evaluation.prepared]
                if 1 - tariff.bills(plans, counts).sum() / bills.sum() > LEAST_SAVING_BY_VARIABLE:
                    self._tried -= {plan.shape.cut for plan in dropped}
                    self._plans = plans
                    return True
        return False

    def _proposals(self, job: Job, counts: np.ndarray, bills: np.ndarray) -> Iterator[Proposal]:
        """Cuts worth planning, for cases that now pay `bills`."""
        first, tariff = self._first, self._tariff(job)
        # A new order for the smaller graph can gain far more than the old plan's shape suggests.
        settled = {v for v in np.flatnonzero(counts.max(0) == 1).tolist() if first.sizes[v] > 1}
        if not any(settled <= cut for cut in tuple(self._tried)):
            yield Proposal(first.shape.cut | settled, first.work)
        extensions = [tariff.extension(plan, counts, bills) for plan in self._plans]
        best = min(extensions, key=lambda proposal: proposal.bill)
        saving = 1 - best.bill / bills.sum()
        promising = saving > _LEAST_SAVING and _repays(job, saving * self._spent)
        if promising and best.cut not in self._tried:
            yield best


def _repays(job: Job, saving: float) -> bool:
    # Each call for samples chooses its cuts afresh, so fewer later calls will use its plans.
    return job.repays_planning(saving / _SEARCH_PRICE / (4 if job.shape.task == "draw" else 1))


def _counts(
    job: Job, possible: PossibleStates, variables: Sequence[int], rows: np.ndarray
) -> np.ndarray:
    """`[rows, variables]`: the slices that a cut makes, or infinity where it may not make any."""
    if not variables:
        return np.ones((len(rows), 0))
    counts = possible.counts(variables, rows).astype(float)
    if job.shape.task == "max":
        counts[(counts > 1) & ~np.isin(variables, list(job.sliceable))] = np.inf
    return counts
