"""Exact inference by belief propagation on a clique tree."""

from collections.abc import Iterable, Sequence
from typing import Any

from torchbp.graphs.clusters import Clusters
from torchbp.inference.exact import ExactEngine
from torchbp.inference.model_tables import Structure
from torchbp.inference.passing import PassingEngine
from torchbp.models import Model
from torchbp.models.orders import checked_order, numbered_clique_tree


class CliqueTreeBP(ExactEngine, PassingEngine):
    """Exact on any network whose cliques fit in memory."""

    def __init__(self, model: Model, order: Iterable[str] | None = None, **options: Any) -> None:
        """`order` eliminates every variable once, in place of the search for a good order.

        The options are `device`, `dtype`, `backend` and `memory_limit`.
        """
        super().__init__(model, **options)
        self.order = None
        if order is not None:
            self.order = tuple([model.variables[v] for v in checked_order(order, model)])

    def _order(self) -> Sequence[int] | None:
        return None if self.order is None else checked_order(self.order, self.model)

    def _clusters(self, structure: Structure) -> Clusters:
        return numbered_clique_tree(self.model, self._order())
