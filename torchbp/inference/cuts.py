"""Choosing which variables to cut out of a dear plan, and for which cases.

A variable with one possible state leaves its tables at no cost, and one with several costs a slice
for each. Evidence rules out states, through structural zeros even those of unobserved variables.
Prices are times, in multiply-adds on a block of cases.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from torchbp.inference.evaluation import Evaluation
from torchbp.inference.job import Job
from torchbp.inference.planner import BLOCK, Prepared, blocks
from torchbp.plan.cost import savings
from torchbp.plan.narrowing import Constraints, PossibleStates

# The prices of narrowing by one nonzero entry of a table, of starting a step, of copying and
# merging one column of the slices, and of starting a group of cases.
_ENTRY_PRICE, _STEP_PRICE, _COLUMN_PRICE, _GROUP_PRICE = 300, 20, 80, 500_000
# A plan with this much work has outgrown the caches, and its multiply-adds take twice as long.
_UNCACHED_WORK = 20_000_000
# A cut plan is searched as if it were to do this much work in all, which takes about as long as
# making this many ordinary plans.
_SEARCHED_WORK, _SEARCH_PRICE = 2**32, 12
# The share of the time that a new plan must promise to save, and each variable that it cuts.
_LEAST_SAVING, _LEAST_SAVING_BY_VARIABLE = 0.07, 0.03
_MOST_PLANS = 12
_MOST_CANDIDATES = 32
_RECENT_CASES = 256


class Cuts:
    """A plan, and others that cut more. One is added when the time spent would have repaid it.

    `counts` is `[cases, variables]`: how many states the evidence leaves each variable.
    """

    def __init__(self, job: Job, first: Prepared) -> None:
        self._planner, self._first = job.planner, first
        self._plans, self._tried = [first], {first.shape.cut}
        self._spent = 0.0  # Since the last plan that helped.
        self._next_look = 0.0
        self._recent_counts = np.zeros((0, len(job.snapshot.structure.everything)))
        self.large_logs = not job.snapshot.structure.conditional
        """Whether the log totals are likely too large to weigh slices by in float32."""

    @cached_property
    def constraints(self) -> Constraints:
        query = self._planner.query(self._first.shape)
        entries = sum([np.count_nonzero(t.nonzero) for t in query.tables if t.nonzero is not None])
        affordable = _ENTRY_PRICE * entries <= self._first.work
        return Constraints(query.sizes, query.tables if affordable else ())

    def may_help(self, job: Job) -> bool:
        """If not, the call counts as answered by the first plan."""
        spent = self._spent + _run_price(self._first, self._first.work) * blocks(job.call.rows)
        if len(self._plans) > 1 or self._is_time_to_look(job, spent):
            return True
        self._spent = spent
        return False

    # The slices of a plan that was made for quite other evidence may be past counting.
    @np.errstate(over="ignore")
    def groups(self, job: Job, possible: PossibleStates) -> list[tuple[np.ndarray, Prepared]]:
        """The rows that each plan is to answer."""
        rows, everything = np.arange(possible.cases), job.snapshot.structure.everything
        plans, (choices, bill) = self._plans, self._assign(job, possible, self._plans)
        self._spent += bill
        if len(rows) <= BLOCK or self._is_time_to_look(job, self._spent):
            counts = _counts(job, possible, everything, rows[:: -(-len(rows) // _RECENT_CASES)])
            self._recent_counts = np.concatenate([counts, self._recent_counts])[:_RECENT_CASES]
            while self._is_time_to_look(job, self._spent):
                # A plan for this call's own pattern of evidence may never be used again.
                if self._add_plan(job, counts if _repays(job, bill) else self._recent_counts):
                    plans = self._plans
                    choices, bill = self._assign(job, possible, plans)
                    self._spent, self._next_look = bill, 0
                else:
                    self._next_look = 2 * self._spent
        return [(rows[choices == choice], plans[choice]) for choice in np.unique(choices)]

    def _is_time_to_look(self, job: Job, spent: float) -> bool:
        return spent >= self._next_look and _repays(job, spent)

    def _lanes(self, job: Job, slices: np.ndarray) -> np.ndarray:
        """That each case pays for. A small call pays for a whole block."""
        narrow = job.options.dtype == torch.float32 and not self._first.needs_float64
        if narrow and self.large_logs:
            slices = np.where(slices > 1, 2 * slices, slices)
        return np.maximum(slices, BLOCK / job.call.rows)

    def _assign(
        self, job: Job, possible: PossibleStates, plans: list[Prepared]
    ) -> tuple[np.ndarray, float]:
        """Each case's plan, and the price of all. A group too small to pay is dissolved."""
        rows, prices = np.arange(possible.cases), np.array([_price(p, p.work) for p in plans])
        open_cuts = [sorted(plan.shape.cut - possible.always) for plan in plans]
        slices = np.stack([_counts(job, possible, cut, rows).prod(1) for cut in open_cuts], 1)
        filled = self._lanes(job, slices) / BLOCK
        bills = filled * prices
        for plan in np.argsort(-prices):
            members = bills.argmin(1) == plan
            elsewhere = np.delete(bills[members], plan, 1).min(1, initial=np.inf).sum()
            if elsewhere < np.ceil(filled[members, plan].sum()) * prices[plan] + _GROUP_PRICE:
                bills[:, plan] = np.inf
        return bills.argmin(1), bills.min(1).sum()

    def _bills(self, job: Job, counts: np.ndarray, plans: list[Prepared]) -> np.ndarray:
        """For each case, its lanes times their price, in the cheapest of `plans`."""
        price = _price if len(plans) > 1 else _run_price
        slices = [counts[:, list(plan.shape.cut)].prod(1) for plan in plans]
        return (self._lanes(job, np.array(slices).T) * [price(p, p.work) for p in plans]).min(1)

    def _add_plan(self, job: Job, counts: np.ndarray) -> bool:
        """Whether some proposal, once planned, turned out to help these cases."""
        first, *others = plans = self._plans
        bills = self._bills(job, counts, plans)
        for cut, work in self._proposals(job, counts, bills):
            self._tried.add(cut)
            cases = 4 ** max(3, int(math.log(_SEARCHED_WORK / (work + 1), 4)))
            cutting = job._replace(shape=first.shape).cutting(cut)
            if (evaluation := Evaluation(cutting.reshaped(expected_cases=cases))).fits:
                plans = [first, *others[2 - _MOST_PLANS :], evaluation.prepared]
                saving = 1 - self._bills(job, counts, plans).sum() / bills.sum()
                if saving > _LEAST_SAVING_BY_VARIABLE:
                    self._tried -= {plan.shape.cut for plan in others[: 2 - _MOST_PLANS]}
                    self._plans = plans
                    return True
        return False

    def _proposals(
        self, job: Job, counts: np.ndarray, bills: np.ndarray
    ) -> Iterator[tuple[frozenset[int], float]]:
        """Cuts worth planning, each with its likely work."""
        first = self._first
        # A new order for the smaller graph can gain far more than the old plan's shape suggests.
        settled = {v for v in np.flatnonzero(counts.max(0) == 1).tolist() if first.sizes[v] > 1}
        if not any(settled <= cut for cut in tuple(self._tried)):
            yield first.shape.cut | settled, first.work
        options = [self._extension(job, plan, counts, bills) for plan in self._plans]
        after, work, cut = min(options, key=lambda option: option[0])
        saving = 1 - after / bills.sum()
        if cut not in self._tried and saving > _LEAST_SAVING and _repays(job, saving * self._spent):
            yield cut, work

    def _extension(
        self, job: Job, base: Prepared, counts: np.ndarray, bills: np.ndarray
    ) -> tuple[float, float, frozenset[int]]:
        """Cut more than `base` does, greedily. Returns the total bill, the work and the cut."""
        allowed = set(range(counts.shape[1])) - base.shape.cut
        candidates, shares, saved = savings(base.cost, base.sizes, allowed, _MOST_CANDIDATES)
        cut, total, works = base.shape.cut, bills.sum(), shares * base.work
        slices = counts[:, list(cut)].prod(1, keepdims=True)
        for _ in candidates:
            prices = _price(base, works.sum() - works @ saved)
            new_bills = self._lanes(job, slices * counts[:, candidates]) * prices
            totals = np.minimum(new_bills, bills[:, None]).sum(0)
            if totals[best := totals.argmin()] > (1 - _LEAST_SAVING_BY_VARIABLE) * total:
                break
            cut, total = cut | {candidates[best]}, totals[best]
            works, slices = works * (1 - saved[:, best]), slices * counts[:, candidates[best], None]
            saved[:, best] = 0
        return total, works.sum(), cut


def _repays(job: Job, saving: float) -> bool:
    # Each call for samples chooses its cuts afresh, so fewer later calls will use its plans.
    return job.repays_planning(saving / _SEARCH_PRICE / (4 if job.shape.task == "draw" else 1))


def _run_price(prepared: Prepared, work: Any) -> Any:
    """Of a block of cases, if the plan had so much work: a number, or an array of them."""
    assert prepared.plan is not None
    return work * np.minimum(1 + work / _UNCACHED_WORK, 3) + _STEP_PRICE * len(prepared.plan.steps)


def _price(prepared: Prepared, work: Any) -> Any:
    """The same for a block of slices, which are taken from the batch and merged into it."""
    assert prepared.plan is not None
    columns = prepared.plan.marginal_columns + prepared.plan.index_columns
    return _run_price(prepared, work) + _COLUMN_PRICE * columns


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
