"""Transposing a whole plan, which gives the plan of its gradient."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from torchbp.graphs.ragged import count_within
from torchbp.plan.steps import (
    Add,
    Contract,
    Deliver,
    Emit,
    Gather,
    Operand,
    Plan,
    Seed,
    Step,
    needed_steps,
)

_ONLY_ENTRY = np.zeros(1, np.int64)


class GradientPlan(NamedTuple):
    """Its `per_case` is the original's, then the derivatives with respect to the log total and,
    if they count, the marginals. Its `marginals` are the gradient of the original `per_case`."""

    plan: Plan
    shared_places: np.ndarray  # The entry of `shared` for each column of the shared gradient.


def gradient_plan(plan: Plan, varies: Callable[[Gather], bool], of_marginals: bool) -> GradientPlan:
    """Recomputes what it needs of `plan`, then goes back through it to the leaves that vary."""
    assert plan.total is not None
    kept = [step for step in plan.steps if of_marginals or not isinstance(step, Emit)]
    forward = needed_steps(kept, plan.total)
    leaves = [step for step in forward if isinstance(step, Gather) and varies(step)]
    columns, shared_places = _shared_columns(leaves)
    first_seed = plan.per_case_columns

    def placed(step: Step) -> Step:
        if isinstance(step, Seed):
            return step._replace(start=first_seed + (1 + step.start if step.source else 0))
        if isinstance(step, Deliver) and not step.leaf.result.batched:
            return step._replace(start=columns[step.start])
        return step

    transposed = Plan(
        plan.sizes,
        tuple(map(placed, transposed_steps(forward, plan.total, varies))),
        plan.total,
        plan.index_columns,
        per_case_columns=first_seed + 1 + plan.marginal_columns * of_marginals,
        marginal_columns=plan.per_case_columns * any(leaf.result.batched for leaf in leaves),
        gradient_columns=len(shared_places),
    )
    return GradientPlan(transposed, shared_places)


def transposed_steps(
    forward: Sequence[Step], total: Operand | None, varies: Callable[[Gather], bool]
) -> list[Step]:
    """Each seed has the start of its `Emit`, or 0 for the total, and each delivery its leaf's."""
    varying = {step.result for step in forward if isinstance(step, Gather) and varies(step)}
    for step in forward:
        if isinstance(step, Contract) and (step.left in varying or step.right in varying):
            varying.add(step.result)

    steps: list[Step] = [step for step in forward if not isinstance(step, Emit)]
    derivatives: dict[Operand, Operand] = {}

    def contribute(operand: Operand, step: Contract | Seed) -> None:
        """An operand that is read several times gets the sum of as many derivatives."""
        if operand in varying:
            steps.append(step)
            if operand in derivatives:
                steps.append(Add(_like(operand), derivatives[operand], step.result))
            derivatives[operand] = steps[-1][0]

    if total is not None:
        contribute(total, Seed(_like(total), None, 0, _ONLY_ENTRY))
    for step in reversed(forward):
        if isinstance(step, Emit):
            contribute(step.source, Seed(_like(step.source), step.source, step.start, step.entries))
        elif (above := derivatives.pop(step[0], None)) and isinstance(step, Contract):
            contribute(step.left, Contract(_like(step.left), above, step.right))
            contribute(step.right, Contract(_like(step.right), above, step.left))
        elif above and isinstance(step, Gather):
            if step.log:
                steps.append(Contract(_like(step.result), above, step.result))
                above = steps[-1][0]
            steps.append(Deliver(above, step.start, step.entries, step))
    return needed_steps(steps, total)


def _like(operand: Operand) -> Operand:
    return Operand(operand.scope, True, operand.support)


def _shared_columns(leaves: list[Gather]) -> tuple[dict[int, int], np.ndarray]:
    """Each distinct shared table's first column, by its start; and each column's place."""
    sizes: dict[int, int] = {}
    for leaf in leaves:
        if not leaf.result.batched:
            sizes[leaf.start] = max(sizes.get(leaf.start, 0), int(leaf.entries.max()) + 1)
    starts, lengths = np.array(list(sizes), np.int64), np.array(list(sizes.values()), np.int64)
    firsts = (np.cumsum(lengths) - lengths).tolist()
    return dict(zip(sizes, firsts, strict=True)), np.repeat(starts, lengths) + count_within(lengths)
