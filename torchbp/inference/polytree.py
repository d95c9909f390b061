"""Pearl's algorithm."""

from collections.abc import Sequence
from typing import Any

from torchbp.errors import ModelError
from torchbp.graphs.clusters import Clusters, bethe_graph
from torchbp.graphs.ragged import Ragged
from torchbp.graphs.undirected import find_loop
from torchbp.inference.calibration import PearlCalibration
from torchbp.inference.exact import ExactEngine
from torchbp.inference.model_tables import Structure
from torchbp.inference.passing import PassingEngine
from torchbp.models import BayesianNetwork, Model
from torchbp.models.orders import numbered_clique_tree


class PolytreeBP(ExactEngine, PassingEngine):
    """Exact on a network with no undirected loop. `calibrate` shows Pearl's five quantities."""

    def __init__(self, model: Model, **options: Any) -> None:
        """The options are `device`, `dtype`, `backend` and `memory_limit`."""
        super().__init__(model, **options)
        self._refuse_loops()
        if isinstance(model, BayesianNetwork):
            self._calibration_type = PearlCalibration

    def _order(self) -> Sequence[int] | None:
        # Asked anew whenever the model has grown. A search finds a tree's perfect order at once.
        self._refuse_loops()
        return None

    def _clusters(self, structure: Structure) -> Clusters:
        self._refuse_loops()
        if not structure.conditional:
            return numbered_clique_tree(self.model, None)
        scopes = [table.variables for table in structure.tables.values()]
        return bethe_graph(Ragged.of(scopes), len(structure.sizes))

    def _refuse_loops(self) -> None:
        edges: list[tuple[Any, str]]
        if isinstance(self.model, BayesianNetwork):
            parents = self.model.parents
            edges = [(parent, child) for child in parents for parent in parents[child]]
        else:
            factors = self.model.factors.values()
            scopes = dict.fromkeys(tuple(sorted(factor.scope)) for factor in factors)
            edges = [(scope, name) for scope in scopes for name in scope]
        if loop := [node for node in find_loop(edges)[1:] if isinstance(node, str)]:
            raise ModelError(
                f"The network has the undirected loop {' - '.join([*loop, loop[0]])}, so it is no "
                "polytree. Use CliqueTreeBP, or LoopyBP."
            )
