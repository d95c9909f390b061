"""Approximate inference by belief propagation on a cluster graph with loops."""

from collections.abc import Iterable
from functools import partial
from numbers import Real
from typing import Any, NoReturn

import numpy as np
import torch

from torchbp.errors import (
    ConvergenceWarning,
    EvidenceError,
    TorchBPError,
    listed,
    require_at_least,
    require_option,
    warn,
)
from torchbp.graphs.clusters import Clusters, bethe_graph, bounded_order, join_graph
from torchbp.graphs.elimination import Scope
from torchbp.graphs.ragged import Ragged
from torchbp.graphs.schedules import Schedule, parallel_schedule, sequential_schedule
from torchbp.inference.call import Call
from torchbp.inference.engine import Answer, Snapshot
from torchbp.inference.model_tables import Structure
from torchbp.inference.passer import Passer, Question
from torchbp.inference.passing import PassingEngine, edge_schedule, require_named_clusters
from torchbp.inference.results import Explanation
from torchbp.inference.rounds import Settings
from torchbp.models import Model
from torchbp.models.cluster_graph import ClusterGraph, Edge
from torchbp.plan.passing import Readout, Wiring

# Past this many tables, finding a join graph takes seconds, and its clusters stack poorly.
_MOST_TABLES_FOR_JOIN = 5_000


class LoopyBP(PassingEngine):
    """Exact on a tree. Elsewhere marginals are approximate and `log_evidence` is an estimate.

    Every query also takes `messages`, an earlier `Calibration` or its messages, to start from.
    """

    _resumes = True

    def __init__(
        self,
        model: Model,
        graph: str | ClusterGraph | None = None,
        schedule: str | Iterable[Edge] = "sequential",
        damping: float = 0.0,
        max_iter: int = 200,
        tol: float = 1e-6,
        *,
        cluster_size: float = 256,
        **options: Any,
    ) -> None:
        """
        `graph` is "bethe", "join" or a `ClusterGraph`; by default a join graph, unless the model
        is huge. No cluster of a join graph has more than `cluster_size` entries, unless one table
        has. `schedule` is "parallel", "sequential" or the (sender, receiver) pairs of one sweep.
        `damping` is the weight of the old message. A case stops once a sweep changes no message or
        sepset belief by `tol`, and `tol=0` runs exactly `max_iter` sweeps. The options are
        `device`, `dtype`, `backend` and `memory_limit`.
        """
        super().__init__(model, **options)
        known = isinstance(graph, ClusterGraph) or graph in (None, "bethe", "join")
        require_option("graph", graph, known, '"bethe", "join" or a ClusterGraph')
        named = isinstance(schedule, str) or not isinstance(schedule, Iterable)
        known = not named or schedule in ("parallel", "sequential")
        require_option("schedule", schedule, known, '"parallel", "sequential" or a list of edges')
        share = isinstance(damping, Real) and 0 <= float(damping) < 1
        require_option("damping", damping, share, "at least 0 and under 1")
        require_at_least("max_iter", max_iter, 0, whole=True)
        require_at_least("tol", tol, 0)
        require_at_least("cluster_size", cluster_size, 1)
        self._graph, self._cluster_size = graph, cluster_size
        self._sweep = schedule if isinstance(schedule, str) else list(schedule)
        self._damping, self._max_iter, self._tol = float(damping), int(max_iter), float(tol)
        # What the user wrote out is checked at once.
        if isinstance(graph, ClusterGraph) or not named:
            snapshot = self._snapshot(Call(model, None))
            self._cached("schedule", snapshot, lambda: self._schedule(self._passer(snapshot)))

    def sample(self, *arguments: Any, **given: Any) -> NoReturn:
        """Refused: beliefs on a graph with loops define no distribution to draw from."""
        raise TorchBPError(
            "LoopyBP cannot sample, because its beliefs need not agree with any one distribution. "
            "Use CliqueTreeBP or VariableElimination."
        )

    def marginal_map(self, *arguments: Any, **given: Any) -> NoReturn:
        """Refused: messages cannot sum some variables before they maximise the others."""
        raise TorchBPError(
            "LoopyBP has no marginal_map, which must sum some variables before it maximises the "
            "others. Use CliqueTreeBP or VariableElimination, or mpe for all the variables."
        )

    def _clusters(self, structure: Structure) -> Clusters:
        if isinstance(self._graph, ClusterGraph) or not isinstance(self._sweep, str):
            require_named_clusters(structure)
        if isinstance(self._graph, ClusterGraph):
            return self._graph.numbered(self.model)
        scopes, sizes = [table.variables for table in structure.tables.values()], structure.sizes
        if self._graph == "bethe" or (self._graph is None and len(scopes) > _MOST_TABLES_FOR_JOIN):
            return bethe_graph(Ragged.of(scopes), len(sizes))
        return join_graph(scopes, sizes, bounded_order(scopes, sizes), self._cluster_size)

    def _schedule(self, passer: Passer) -> tuple[Schedule, Settings]:
        schedule, loop_free = sequential_schedule(passer.graph)
        if self._sweep == "parallel":
            schedule = parallel_schedule(passer.graph)
        elif not isinstance(self._sweep, str):
            schedule = edge_schedule(self._sweep, passer.graph)
            if self._tol and (unsent := 2 * len(passer.graph.edges) - len(set(schedule.messages))):
                warn(
                    f"The schedule never sends {unsent:,} of the graph's messages, so evidence may "
                    "not reach every belief, even in a case that converges.",
                    ConvergenceWarning,
                )
        if loop_free and self._sweep == "sequential" and not self._damping and self._tol:
            # The first sweep is exact, so it needs no second to confirm it.
            return schedule, Settings(min(self._max_iter, 1), tolerance=2.0)
        return schedule, Settings(self._max_iter, self._damping, self._tol)

    def _checked(self, answer: Answer, settings: Settings) -> Answer:
        assert answer.converged is not None
        failed = ~answer.converged & answer.possible()
        if settings.tolerance and (count := int(failed.count_nonzero())):
            warn(
                f"{count:,} of {len(failed):,} cases did not converge in {settings.max_iter:,} "
                "sweeps; .converged says which. More damping or a larger max_iter may help.",
                ConvergenceWarning,
            )
        return answer

    def _infer(
        self,
        call: Call,
        snapshot: Snapshot,
        targets: tuple[Scope, ...],
        log: bool,
        dtype: torch.dtype,
    ) -> Answer:
        about = "marginals" if targets is snapshot.structure.all_targets else targets
        return self._pass(call, snapshot, about, partial(self._readout, targets), dtype, log=log)[0]

    def _most_probable(self, call: Call, variables: tuple[int, ...]) -> Answer:
        snapshot = self._snapshot(call)
        readout = self._passer(snapshot).decoder.readout
        return self._pass(call, snapshot, "mpe", lambda _: readout, self.dtype, log=True)[0]

    def _explain(
        self,
        call: Call,
        snapshot: Snapshot,
        observed: tuple[int, ...],
        targets: tuple[Scope, ...],
        cases: int,
    ) -> Explanation:
        passer = self._passer(snapshot)
        schedule, settings = self._schedule(passer)
        readout, options = partial(self._readout, targets), self._options(self.dtype)
        question = Question(targets, None, lambda wiring: (schedule, readout(wiring)))
        return passer.explanation(call, snapshot, options, question, settings, cases)

    def _readout(self, targets: tuple[Scope, ...], wiring: Wiring) -> Readout:
        scopes = Ragged.of(targets)
        if (scopes.lengths == 1).all():
            return Readout(wiring.homes[scopes.values], scopes)
        (target,), clusters = targets, wiring.graph.scopes
        owners = clusters.owners[np.isin(clusters.values, target)]
        held = np.bincount(owners, minlength=len(clusters))
        if not len(holders := np.flatnonzero(held == len(target))):
            raise EvidenceError(
                f"No cluster holds {listed([self.model.variables[v] for v in target])} together, "
                "so LoopyBP has no joint belief of them. Give a graph with such a cluster, or use "
                "an exact engine."
            )
        return Readout(holders[[clusters.lengths[holders].argmin()]], scopes)
