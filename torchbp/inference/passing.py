"""What the engines that pass messages share: a cluster graph, schedules and `calibrate`."""

from abc import abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbp.collector import no_cycle_collection
from torchbp.errors import EvidenceError, ModelError, TorchBPError
from torchbp.graphs.clusters import Clusters
from torchbp.graphs.schedules import Schedule, listed_schedule, sequential_schedule
from torchbp.inference.calibration import Calibration
from torchbp.inference.call import Call
from torchbp.inference.engine import Answer, Engine, Snapshot
from torchbp.inference.evidence import common_length
from torchbp.inference.levelling import solve_levelled
from torchbp.inference.model_tables import Structure
from torchbp.inference.passer import ALL_BELIEFS, Passer, Question
from torchbp.inference.rounds import Settings
from torchbp.models.cluster_graph import ClusterGraph, Edge, is_edge
from torchbp.models.factor import as_table, entry_rule, first_bad_entry
from torchbp.plan.passing import Readout

# A zero in a warm start may come from other evidence, and would never go away, so it is lifted.
_WARM_FLOOR = 1e-12


class PassingEngine(Engine):
    _calibration_type = Calibration

    @property
    def graph(self) -> ClusterGraph:
        """The cluster graph on which `calibrate` passes messages."""
        snapshot = self._snapshot(Call(self.model, None))
        require_named_clusters(snapshot.structure)
        return ClusterGraph.named(self._passer(snapshot).graph, self.model)

    def calibrate(
        self, evidence: Any = None, *, schedule: Iterable[Edge] | None = None, **given: Any
    ) -> Calibration:
        """Every cluster's and sepset's belief, and every message.

        With a `schedule`, just those messages are sent, in order and undamped. An empty one shows
        the start, from which `Calibration.send` goes on one message at a time.
        """
        call = self._call(evidence, given)
        return self._calibrate(call, None if schedule is None else list(schedule), lifted=True)

    @abstractmethod
    def _clusters(self, structure: Structure) -> Clusters: ...

    def _schedule(self, passer: Passer) -> tuple[Schedule, Settings]:
        """By default, one exact sweep of a tree."""
        return sequential_schedule(passer.graph)[0], Settings(max_iter=1)

    def _checked(self, answer: Answer, settings: Settings) -> Answer:
        """What becomes of the answer to the engine's own schedule."""
        return Answer(answer.flat, answer.log_total)

    def _passer(self, snapshot: Snapshot) -> Passer:
        def make() -> Passer:
            with no_cycle_collection():
                return Passer(snapshot.structure, self._clusters(snapshot.structure))

        return self._cached("passer", snapshot, make)

    def _pass(
        self,
        call: Call,
        snapshot: Snapshot,
        about: Hashable,
        readout: Any,
        dtype: torch.dtype,
        *,
        log: bool = False,
        edges: list[Edge] | None = None,
        lifted: bool = True,
    ) -> tuple[Answer, Schedule]:
        """Run the engine's schedule, or send `edges`. `readout` makes what `about` names."""
        passer = self._passer(snapshot)
        if edges is None:
            schedule, settings = self._cached("schedule", snapshot, lambda: self._schedule(passer))
        else:
            schedule, settings = edge_schedule(edges, passer.graph, EvidenceError), Settings(1)
        sent = None if edges is None else schedule.messages.tobytes()
        question = Question(about, sent, lambda wiring: (schedule, readout(wiring)))
        messages = None if call.messages is None else _warm_start(call, passer, lifted)
        if messages is not None and messages.requires_grad:
            snapshot = snapshot._replace(differentiable=True)

        def solve(call: Call, snapshot: Snapshot, dtype: torch.dtype) -> Answer:
            options = self._options(dtype)
            return passer.answer(call, snapshot, options, question, settings, log, messages)

        # An approximate assignment comes with its own weight, however small.
        answer = solve_levelled(solve, call, snapshot, dtype, compares=about not in ((), "mpe"))
        if edges is None:
            return self._checked(answer, settings), schedule
        return Answer(answer.flat, answer.log_total), schedule

    def _calibrate(self, call: Call, edges: list[Edge] | None, lifted: bool) -> Calibration:
        snapshot = self._snapshot(call)
        require_named_clusters(snapshot.structure)
        graph = self._passer(snapshot).graph
        readout = Readout(np.arange(len(graph.scopes)), graph.scopes, edges=True)
        # Messages are kept in float64, so that going on from them loses nothing.
        answer, schedule = self._pass(
            call,
            snapshot,
            ALL_BELIEFS,
            lambda _: readout,
            torch.float64,
            edges=edges,
            lifted=lifted,
        )
        send = partial(self._send, call.resumed(None))
        answer = self._for_caller(call, answer)
        return self._calibration_type(self.model, graph, answer, self.dtype, schedule, send)

    def _send(self, call: Call, start: Calibration, edge: Edge) -> Calibration:
        return self._calibrate(call.resumed(start), [edge], lifted=False)


def require_named_clusters(structure: Structure) -> None:
    if structure.hidden.cpts:
        raise ModelError(
            "This model's structured factors pass messages over hidden variables, so its clusters "
            "can be neither shown nor given. Use marginals or joint, or give those factors as "
            "full tables."
        )


def edge_schedule(
    edges: Iterable[Edge], graph: Clusters, error: type[TorchBPError] = ModelError
) -> Schedule:
    return listed_schedule([_message_number(edge, graph, error) for edge in edges], graph)


def _message_number(edge: Edge, graph: Clusters, error: type[TorchBPError]) -> int:
    if not is_edge(edge) or tuple(edge) not in graph.message_numbers:
        raise error(f"{edge} is not a (sender, receiver) pair along an edge of the cluster graph.")
    return graph.message_numbers[edge[0], edge[1]]


def _warm_start(call: Call, passer: Passer, lifted: bool) -> Tensor:
    """`[cases or 1, entries]`. Messages with a batch axis give the call one."""
    given, graph = call.messages, passer.graph
    if isinstance(given, Calibration) and given.numbered is graph:
        # An impossible case has left NaN, and starts afresh.
        flat = given.flat_messages().nan_to_num(_WARM_FLOOR)
    else:
        flat = _flat_messages(
            given.unrounded() if isinstance(given, Calibration) else given, passer
        )
    call.widen("messages", len(flat) if flat.ndim == 2 else None)
    flat = flat.reshape(-1, flat.shape[-1]) if flat.numel() else flat.new_zeros(1, flat.shape[-1])
    return flat.clamp_min(_WARM_FLOOR) if lifted else flat


def _flat_messages(given: Any, passer: Passer) -> Tensor:
    """From a mapping by sender and receiver, in which a message left out is uniform."""
    if not isinstance(given, Mapping):
        raise EvidenceError("messages= takes a Calibration, or a dict by (sender, receiver).")
    graph, sizes = passer.graph, passer.structure.sizes
    shapes = [[sizes[v] for v in sepset] for sepset in graph.sepsets.tolist() for _ in range(2)]
    messages = [
        torch.ones(shape, dtype=torch.float64, device="cpu").reshape(-1) for shape in shapes
    ]
    for edge, values in given.items():
        number, what = _message_number(edge, graph, EvidenceError), f"The message {edge}"
        message, shape = as_table(values, what, EvidenceError).cpu(), shapes[number]
        if shape not in (list(message.shape), list(message.shape[1:])):
            raise EvidenceError(
                f"{what} has shape {list(message.shape)}, but its sepset has {shape}."
            )
        message = message.nan_to_num(1, torch.inf, -torch.inf)
        if first_bad_entry(message, log=False) is not None:
            raise EvidenceError(f"{what} is not valid. {entry_rule(log=False)}")
        messages[number] = message.double().reshape(*message.shape[: message.ndim - len(shape)], -1)
    cases = common_length([("messages", len(m)) for m in messages if m.ndim == 2])
    batch = () if cases is None else (cases,)
    shares = [(m / m.sum(-1, keepdim=True)).nan_to_num(0).expand(*batch, -1) for m in messages]
    return torch.cat([torch.zeros(*batch, 0, dtype=torch.float64, device="cpu"), *shares], -1)
