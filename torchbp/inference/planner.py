"""From the shape of a call to an executable plan, through a bounded cache."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from torchbp.backends.base import Executable
from torchbp.backends.choice import executable_for
from torchbp.graphs.directed import ancestral_set
from torchbp.graphs.elimination import CliqueTooLargeError, Scope
from torchbp.inference.cache import RecentCache
from torchbp.inference.given_tables import Role
from torchbp.inference.model_tables import Structure
from torchbp.inference.precision import Ladder, outgrows_float32
from torchbp.plan.cost import Cost, cost_of
from torchbp.plan.gradient import GradientPlan, gradient_plan
from torchbp.plan.lowering import make_plan
from torchbp.plan.query import Query
from torchbp.plan.steps import Gather, Plan

_MOST_PLANS = 64
_MOST_GRADIENT_PLANS = 4
_MOST_CUT_PLANS = 8
_MOST_RENTS = 4096
# After this many plans, the calls evidently vary, and a general plan is worth having.
_PLANS_BEFORE_GENERAL = 3
# In multiply-adds on a block of cases: planning, for each variable; and starting a step.
PLANNING_COST = 300_000
_STEP_COST = 10
BLOCK = 16

# What is wanted of the targets: their posteriors, their most probable states, or a draw.
Task = Literal["sum", "max", "draw"]


class Shape(NamedTuple):
    """All that decides a call's plan. `Query` explains the last three."""

    backend: str
    observed: tuple[int, ...]  # The variable of each column of indices; -1 for a column to ignore.
    targets: tuple[Scope, ...]
    given: tuple[Role, ...]
    expected_cases: int
    task: Task = "sum"
    watched: bool = False
    cut: frozenset[int] = frozenset()
    same_evidence: bool = False


@dataclass(frozen=True)
class Prepared:
    shape: Shape
    needs_float64: bool
    # Both are None where no machine could run the plan, and `hopeless` then says why.
    plan: Plan | None = None
    executable: Executable | None = None
    hopeless: Cost | None = None
    ladder: Ladder = field(default_factory=Ladder)
    gradients: RecentCache[Hashable, tuple[GradientPlan, Executable]] = field(
        default_factory=lambda: RecentCache(_MOST_GRADIENT_PLANS)
    )

    @cached_property
    def cost(self) -> Cost:
        return self.hopeless or cost_of(cast(Plan, self.plan))

    @property
    def sizes(self) -> Sequence[int]:
        return self.plan.sizes if self.plan else ()

    @property
    def work(self) -> int:
        """In multiply-adds for each case."""
        return self.executable.multiply_adds() if self.executable else self.cost.multiply_adds


def expected_cases(cases: int) -> int:
    """How many cases a plan will likely serve in all, in a few classes so calls share plans."""
    return 1_000 if cases <= 16 else 30_000 if cases <= 16_384 else 1_000_000


def blocks(cases: int) -> int:
    return -(-cases // BLOCK)


class Planner:
    """Plans for one `Structure` of a model."""

    def __init__(self, structure: Structure, order: Sequence[int] | None) -> None:
        self.structure = structure
        self._order = None if order is None else structure.hidden.completed(order)
        self._plans: RecentCache[Shape, Prepared] = RecentCache(_MOST_PLANS)
        self.cuts: RecentCache[Shape, Any] = RecentCache(_MOST_CUT_PLANS)
        self._rents: dict[Shape, int] = {}
        self._scratch: list[np.ndarray] = []

    def general(self, shape: Shape, cases: int) -> Prepared | None:
        """The plan in which every variable is observed and asked for, if it should serve this call.

        Planning a small query costs far more than running the general plan. So a shape gets its
        own plan only once its calls have spent as much on the general one as planning would cost.
        """
        # The same seed must give the same samples, whatever came before.
        if shape.task == "draw":
            return None
        everything, all_targets = self.structure.everything, self.structure.all_targets
        wants_all = shape.targets == all_targets
        at_once = wants_all and cases <= BLOCK
        if not at_once and (shape in self._plans or len(self._plans) < _PLANS_BEFORE_GENERAL):
            return None
        if not (wants_all or (shape.task == "sum" and all(len(t) == 1 for t in shape.targets))):
            return None
        general = self.prepared(
            shape._replace(observed=everything, targets=all_targets if shape.targets else ())
        )
        if at_once:
            return general
        if len(self._rents) > _MOST_RENTS:
            self._rents.clear()
        work = general.work + (_STEP_COST * len(general.plan.steps) if general.plan else 0)
        rent = self._rents[shape] = self._rents.get(shape, 0) + work * blocks(cases)
        return general if rent < PLANNING_COST * len(everything) else None

    def prepared(self, shape: Shape) -> Prepared:
        return self._plans.get(shape, lambda: self._prepare(shape))

    def gradient(
        self, prepared: Prepared, shared: np.ndarray, per_case: bool, of_marginals: bool
    ) -> tuple[GradientPlan, Executable]:
        """With respect to the entries of `shared` marked true, and perhaps all of `per_case`."""

        def varies(leaf: Gather) -> bool:
            return per_case if leaf.result.batched else bool(shared[leaf.start])

        def make() -> tuple[GradientPlan, Executable]:
            assert prepared.plan is not None
            gradient = gradient_plan(prepared.plan, varies, of_marginals)
            return gradient, executable_for(gradient.plan, prepared.shape.backend, self._scratch)

        return prepared.gradients.get((shared.tobytes(), per_case, of_marginals), make)

    def _prepare(self, shape: Shape) -> Prepared:
        query = self.query(shape)
        wide = outgrows_float32(len(query.tables), map(query.sizes.__getitem__, query.variables))
        try:
            plan = make_plan(query, shape.expected_cases)
        except CliqueTooLargeError as error:
            cost = Cost(None, len(error.clique) - 1, error.clique, error.entries, error.entries, ())
            return Prepared(shape, wide, hopeless=cost)
        executable = executable_for(plan, shape.backend, self._scratch)
        return Prepared(shape, wide, plan, executable)

    def query(self, shape: Shape) -> Query:
        structure = self.structure
        stand_ins, likelihoods, columns = structure.given_tables(shape.given)
        given = [*stand_ins.values(), *likelihoods]
        observed = {variable: column for column, variable in enumerate(shape.observed)}
        observed.pop(-1, None)

        variables: Sequence[int] = range(len(structure.sizes))
        keys = list(structure.tables)
        if structure.conditional:
            parents = [table.variables[:-1] for table in structure.tables.values()]
            touched = chain(observed, *shape.targets, *[table.variables for table in given])
            variables = sorted(ancestral_set(parents, touched))
            keys = [keys[variable] for variable in variables]
        drawn, chosen = shape.task == "draw", None
        if shape.task != "sum":
            # Summing hidden variables out first would rebuild the full tables that they avoid.
            chosen = frozenset(variables)
            if not drawn:
                chosen &= structure.hidden.determined_by(chain(*shape.targets))
        return Query(
            structure.sizes,
            variables,
            [structure.table(key) for key in keys if key not in stand_ins] + given,
            observed,
            shape.targets if shape.task == "sum" else (),
            columns,
            self._order,
            watched=shape.watched,
            cut=shape.cut,
            same_evidence=shape.same_evidence,
            chosen=chosen,
            drawn=drawn,
            ancestral=drawn and structure.conditional and not observed and not given,
        )
