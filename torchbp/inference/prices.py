"""What cases cost in plans that cut variables out. A price is a time, in multiply-adds on a block.

A variable with one possible state leaves its tables at no cost, and one with several costs a slice
for each. `counts` is `[cases, variables]`: how many states the evidence leaves each variable.
"""

from typing import Any, NamedTuple

import numpy as np

from torchbp.inference.planner import BLOCK, Prepared
from torchbp.plan.cost import savings

# Of starting a step, of copying and merging one column of the slices, and of starting a group.
_STEP_PRICE, _COLUMN_PRICE, _GROUP_PRICE = 20, 80, 500_000
# A plan with this much work has outgrown the caches, and its multiply-adds take twice as long.
_UNCACHED_WORK = 20_000_000
# The share of the time that each further variable in a cut must save.
LEAST_SAVING_BY_VARIABLE = 0.03
_MOST_CANDIDATES = 32


class Proposal(NamedTuple):
    """A cut that has no plan yet, and what it is likely to cost."""

    cut: frozenset[int]
    work: float
    bill: float = np.inf


class Tariff(NamedTuple):
    """The prices for the cases of one call."""

    cases: int
    widens: bool  # Whether slices that are to be merged run in float64, and others in float32.

    def assign(self, plans: list[Prepared], slices: np.ndarray) -> tuple[np.ndarray, float]:
        """Each case's plan, and the price of all. A group too small to pay is dissolved.

        `slices` is `[cases, plans]`.
        """
        prices = np.array([_price(plan, plan.work) for plan in plans])
        filled = self._lanes(slices) / BLOCK
        bills = filled * prices
        for plan in np.argsort(-prices):
            members = bills.argmin(1) == plan
            elsewhere = np.delete(bills[members], plan, 1).min(1, initial=np.inf).sum()
            if elsewhere < np.ceil(filled[members, plan].sum()) * prices[plan] + _GROUP_PRICE:
                bills[:, plan] = np.inf
        return bills.argmin(1), bills.min(1).sum()

    def bills(self, plans: list[Prepared], counts: np.ndarray) -> np.ndarray:
        """For each case, its lanes times their price, in the cheapest of `plans`."""
        price = _price if len(plans) > 1 else run_price
        slices = np.stack([counts[:, list(plan.shape.cut)].prod(1) for plan in plans], 1)
        return (self._lanes(slices) * [price(plan, plan.work) for plan in plans]).min(1)

    def extension(self, base: Prepared, counts: np.ndarray, bills: np.ndarray) -> Proposal:
        """Cut more than `base` does, greedily, for cases that now pay `bills`."""
        allowed = set(range(counts.shape[1])) - base.shape.cut
        candidates, shares, saved = savings(base.cost, base.sizes, allowed, _MOST_CANDIDATES)
        cut, total, works = base.shape.cut, bills.sum(), shares * base.work
        slices = counts[:, list(cut)].prod(1, keepdims=True)
        for _ in candidates:
            prices = _price(base, works.sum() - works @ saved)
            new_bills = self._lanes(slices * counts[:, candidates]) * prices
            totals = np.minimum(new_bills, bills[:, None]).sum(0)
            if totals[best := totals.argmin()] > (1 - LEAST_SAVING_BY_VARIABLE) * total:
                break
            cut, total = cut | {candidates[best]}, totals[best]
            works, slices = works * (1 - saved[:, best]), slices * counts[:, candidates[best], None]
            saved[:, best] = 0
        return Proposal(cut, works.sum(), total)

    def _lanes(self, slices: np.ndarray) -> np.ndarray:
        """That each case pays for. A small call pays for a whole block."""
        if self.widens:
            slices = np.where(slices > 1, 2 * slices, slices)
        return np.maximum(slices, BLOCK / self.cases)


def run_price(prepared: Prepared, work: Any) -> Any:
    """Of a block of cases, if the plan had so much work: a number, or an array of them."""
    assert prepared.plan is not None
    return work * np.minimum(1 + work / _UNCACHED_WORK, 3) + _STEP_PRICE * len(prepared.plan.steps)


def _price(prepared: Prepared, work: Any) -> Any:
    """The same for a block of slices, which are taken from the batch and merged into it."""
    assert prepared.plan is not None
    columns = prepared.plan.marginal_columns + prepared.plan.index_columns
    return run_price(prepared, work) + _COLUMN_PRICE * columns
