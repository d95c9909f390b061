"""One call to an exact engine, together with what it asks for."""

from collections.abc import Collection
from typing import NamedTuple

from torchbp.inference.call import Call
from torchbp.inference.engine import Snapshot
from torchbp.inference.machine import Options
from torchbp.inference.planner import PLANNING_COST, Planner, Shape

# Planning anew takes at least as long as this many multiply-adds on a block.
_LEAST_PLANNING_COST = 200_000_000
# A batch is likely to be followed by others like it.
_MOST_REUSES = 16


class Job(NamedTuple):
    planner: Planner
    call: Call
    snapshot: Snapshot
    options: Options
    shape: Shape
    log: bool

    @property
    def sizes(self) -> list[int]:
        return self.snapshot.structure.sizes

    @property
    def sliceable(self) -> set[int]:
        """A maximum over the slices of a summed variable would be wrong."""
        if self.shape.task == "max":
            return {variable for (variable,) in self.shape.targets}
        return set(self.snapshot.structure.everything)

    def reshaped(self, **changes: object) -> "Job":
        return self._replace(shape=self.shape._replace(**changes))  # type: ignore[arg-type]

    def cutting(self, variables: Collection[int]) -> "Job":
        """A variable that has no column of indices gets one, after the others."""
        observed = (*self.shape.observed, *sorted(set(variables) - set(self.shape.observed)))
        return self.reshaped(
            observed=observed, cut=self.shape.cut.union(variables), same_evidence=False
        )

    def repays_planning(self, saving: float) -> bool:
        """Whether to make a new plan that saves this call so many multiply-adds on blocks."""
        planning = max(PLANNING_COST * len(self.sizes), _LEAST_PLANNING_COST)
        return saving * min(self.call.rows, _MOST_REUSES) > planning
