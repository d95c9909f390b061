"""Exact inference by variable elimination."""

from collections.abc import Iterable, Sequence
from typing import Any

from torchbp.inference.exact import ExactEngine
from torchbp.models import Model
from torchbp.models.cluster_graph import ClusterGraph
from torchbp.models.model import checked_scope
from torchbp.models.orders import searched_order


class VariableElimination(ExactEngine):
    """Sums variables out one at a time, after pruning those that the query does not need.

    Several marginals come from the transpose of one elimination, not from one elimination each.
    """

    def __init__(self, model: Model, order: Iterable[str] | None = None, **options: Any) -> None:
        """Variables that `order` leaves out go last. Without it, each query gets a searched order.

        The options are `device`, `dtype`, `backend` and `memory_limit`.
        """
        super().__init__(model, **options)
        self._first = None
        if order is not None:
            self._first = checked_scope(order, model.states, "The variables of the order")

    @property
    def order(self) -> tuple[str, ...]:
        """The given order, completed; or else a good one for the whole model."""
        return tuple([self.model.variables[v] for v in self._order() or searched_order(self.model)])

    def clique_tree(self) -> ClusterGraph:
        """The products of `order` as cliques, and its results as sepsets."""
        return ClusterGraph.clique_tree(self.model, self.order)

    def _order(self) -> Sequence[int] | None:
        if self._first is None:
            return None
        names = dict.fromkeys([*self._first, *self.model.variables])
        return list(map(self.model.position, names))
