"""Calibrated cluster graphs: their beliefs and messages."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchbp.graphs.clusters import Clusters
from torchbp.graphs.ragged import Ragged
from torchbp.graphs.schedules import Schedule
from torchbp.inference.engine import Answer
from torchbp.models import Model
from torchbp.models.cluster_graph import ClusterGraph, Edge
from torchbp.models.orders import state_counts

Key = TypeVar("Key")


class Views(Mapping[Key, Tensor], Generic[Key]):
    """Tensors that are cut out of a larger one only when they are asked for."""

    def __init__(self, numbers: Mapping[Key, int], make: Callable[[int], Tensor]) -> None:
        self._numbers, self._make = numbers, make

    def __getitem__(self, key: Key) -> Tensor:
        return self._make(self._numbers[key])

    def __iter__(self) -> Iterator[Key]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)

    def __reduce__(self) -> tuple[Any, ...]:
        # Without a clone, each view would take along all of the larger tensor.
        made = {number: self._make(number).clone() for number in self._numbers.values()}
        return Views, (self._numbers, made.__getitem__)


class _Beliefs(Sequence[Tensor]):
    def __init__(self, count: int, make: Callable[[int], Tensor]) -> None:
        self._numbers, self._make = range(count), make

    def __getitem__(self, index: Any) -> Any:
        chosen = self._numbers[index]
        return self._make(chosen) if isinstance(chosen, int) else list(map(self._make, chosen))

    def __len__(self) -> int:
        return len(self._numbers)


class _EitherWay(dict[Edge, int]):
    def __missing__(self, edge: Edge) -> int:
        if edge[::-1] not in self:
            raise KeyError(edge)
        return self[edge[1], edge[0]]


class Calibration:
    """Each tensor is `[cases, states of each variable...]`, in the order of its scope, and sums
    to 1. With a single case, nothing has a case axis."""

    def __init__(
        self,
        model: Model,
        numbered: Clusters,
        answer: Answer,
        dtype: torch.dtype,
        sent: Schedule,
        send: Callable[["Calibration", Edge], "Calibration"],
    ) -> None:
        """`answer.flat` holds the beliefs of clusters and of sepsets, and then the messages."""
        self._model, self.numbered, self._flat, self._dtype = model, numbered, answer.flat, dtype
        self._sent, self._send = sent, send
        self.log_evidence = answer.log_total.to(dtype)
        """Exact once a clique tree is calibrated; otherwise the Bethe estimate."""
        self.converged, self.iterations = answer.converged, answer.iterations
        sepsets = numbered.sepsets
        of_messages = sepsets.take(np.arange(2 * len(sepsets)) // 2)
        scopes = Ragged.joined([numbered.scopes, sepsets, of_messages])
        self._shapes = scopes.looked_up(np.array(state_counts(model), np.int64))
        self._starts = np.concatenate([[0], self._shapes.products().astype(np.int64).cumsum()])
        self._first_message = len(numbered.scopes) + len(sepsets)

    @cached_property
    def graph(self) -> ClusterGraph:
        return ClusterGraph.named(self.numbered, self._model)

    @property
    def possible(self) -> Tensor:
        return self.log_evidence > -math.inf

    @property
    def beliefs(self) -> Sequence[Tensor]:
        """By cluster."""
        return _Beliefs(len(self.numbered.scopes), self._tensor)

    @cached_property
    def sepset_beliefs(self) -> Mapping[Edge, Tensor]:
        """By edge, whose ends may come in either order."""
        edges = enumerate(self.numbered.edges.tolist(), len(self.numbered.scopes))
        return Views(_EitherWay({(i, j): number for number, (i, j) in edges}), self._tensor)

    @cached_property
    def messages(self) -> Mapping[Edge, Tensor]:
        """By sender and receiver."""
        return Views(self.numbered.message_numbers, self._message)

    @property
    def schedule(self) -> list[Edge]:
        """The messages of one sweep, in the order in which they were sent."""
        in_order = self._sent.messages[np.argsort(self._sent.stages, kind="stable")]
        senders, receivers = self.numbered.senders[in_order], self.numbered.receivers[in_order]
        return list(zip(senders.tolist(), receivers.tolist(), strict=True))

    def send(self, sender: int, receiver: int) -> "Calibration":
        """The calibration after one more message, undamped. This one stays as it is."""
        return self._send(self, (sender, receiver))

    def flat_messages(self) -> Tensor:
        """`[cases, entries]` in float64: all the messages side by side."""
        return self._flat[..., self._starts[self._first_message] :]

    def unrounded(self) -> Mapping[Edge, Tensor]:
        """`messages` in float64, where a small entry has not become a zero."""
        return {
            edge: self._part(self._first_message + number)
            for edge, number in self.numbered.message_numbers.items()
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not isinstance(value, Views)}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self.numbered.scopes):,} clusters>"

    def _tensor(self, number: int) -> Tensor:
        return self._part(number).to(self._dtype)

    def _message(self, number: int) -> Tensor:
        return self._tensor(self._first_message + number)

    def _part(self, number: int) -> Tensor:
        entries = self._flat[..., self._starts[number] : self._starts[number + 1]]
        return entries.reshape((*entries.shape[:-1], *self._shapes[number]))


class PearlCalibration(Calibration):
    """Pearl's five quantities, which are messages and beliefs of a polytree's Bethe graph."""

    @property
    def prior(self) -> Mapping[str, Tensor]:
        """π(x): what the evidence above a variable says of it."""
        return self._by_variable(lambda family, own: self.messages[family, own])

    @property
    def likelihood(self) -> Mapping[str, Tensor]:
        """λ(x): that of the evidence at and below a variable, scaled to a maximum of 1."""
        return self._by_variable(lambda family, own: _peaking_at_one(self.messages[own, family]))

    @property
    def belief(self) -> Mapping[str, Tensor]:
        return self._by_variable(lambda family, own: self.beliefs[own])

    @property
    def message_to_parent(self) -> Mapping[tuple[str, str], Tensor]:
        """By child and parent, over the parent's states, scaled to a maximum of 1."""
        numbers = {(child, parent): n for (parent, child), n in self._arcs.items()}
        return Views(numbers, lambda n: _peaking_at_one(self._message(n)))

    @property
    def message_to_child(self) -> Mapping[tuple[str, str], Tensor]:
        """By parent and child, over the parent's states."""
        return Views(self._arcs, lambda n: self._message(n + 1))

    @cached_property
    def _positions(self) -> dict[str, int]:
        names = self._model.variables[: len(self.numbered.homes)]  # The model may have grown.
        return {name: index for index, name in enumerate(names)}

    @cached_property
    def _arcs(self) -> dict[tuple[str, str], int]:
        """For each parent and child, the message from the child's table to the parent."""
        names = list(self._positions)
        ends = [(family, own - len(names)) for family, own in self.numbered.edges.tolist()]
        return {(names[p], names[c]): 2 * edge for edge, (c, p) in enumerate(ends) if p != c}

    def _by_variable(self, pick: Callable[[int, int], Tensor]) -> Mapping[str, Tensor]:
        """`pick` takes the clusters of a variable's table and of the variable itself."""
        return Views(self._positions, lambda v: pick(v, len(self._positions) + v))


def _peaking_at_one(message: Tensor) -> Tensor:
    return message / message.amax(-1, keepdim=True)
