"""Bayesian networks."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import torch

from torchbp.errors import EvidenceError, ModelError, require_option
from torchbp.graphs.directed import find_cycle
from torchbp.models.factor import Factor, States, as_table, check_factor, describe_table
from torchbp.models.labels import UNOBSERVED, state_index
from torchbp.models.model import Labels, Model, checked_scope, state_labels
from torchbp.models.rules import Operation, Rule
from torchbp.models.structured import (
    gate_factor,
    noisy_max_parameters,
    noisy_or_parameters,
    require_binary,
)


class Node(NamedTuple):
    """The arguments of `BayesianNetwork.add`, as a value."""

    name: str
    states: Labels
    table: Any
    parents: Sequence[str] = ()
    normalize: bool = False
    rule: Rule | None = None  # Of a noisy node, whose `table` is its parameters.


class BayesianNetwork(Model):
    """A directed acyclic graph with a conditional probability table (CPT) for each variable."""

    def __init__(self) -> None:
        super().__init__()
        self._parents: dict[str, tuple[str, ...]] = {}
        self._noisy_sources: dict[frozenset[torch.Tensor], list[torch.Tensor]] = {}

    @property
    def parents(self) -> Mapping[str, tuple[str, ...]]:
        """Each variable's parents, in the order of its table's axes."""
        return MappingProxyType(self._parents)

    def add(
        self,
        name: str,
        states: Labels,
        table: Any,
        parents: Sequence[str] = (),
        *,
        normalize: bool = False,
    ) -> None:
        """Add a variable whose parents are already in the network.

        `states` is a list of labels or a count. `table` is `[states of each parent..., states]`.
        Each row must sum to 1 within 0.02, unless `normalize` takes rows as weights.
        """
        known = self._states_with(name, states)
        self._append(_conditional(Node(name, states, table, parents, normalize), known), known)

    def add_noisy_or(
        self,
        name: str,
        parents: Sequence[str],
        probabilities: Any,
        leak: Any = 0.0,
        *,
        states: Labels = 2,
    ) -> None:
        """Add a variable that each true parent makes true with its own probability, as does `leak`.

        `probabilities` is `[parents]`, or one for all. A variable's second state means true.
        `tables[name]` is laid out as by `add_noisy_max`.
        """
        known = self._states_with(name, states)
        scope = _family(name, parents, known)
        require_binary(scope, known, f"The noisy-OR {name}")
        recipe = partial(noisy_or_parameters, name, len(scope) - 1, probabilities, leak)
        self._append_noisy(scope, recipe, known)

    def add_noisy_max(
        self, name: str, parents: Sequence[str], effects: Any, leak: Any = None, *, states: Labels
    ) -> None:
        """Add a variable that is the strongest of independent effects. Its first state is absent.

        Each parent's effect is `[its states, states]`, and `leak` is `[states]`. Their rows, in
        that order, are `tables[name]`: `[states of all the parents + 1, states]`.
        """
        known = self._states_with(name, states)
        scope = _family(name, parents, known)
        sizes = {variable: len(known[variable]) for variable in scope}
        self._append_noisy(scope, partial(noisy_max_parameters, sizes, effects, leak), known)

    def add_or(self, name: str, parents: Sequence[str], *, states: Labels = 2) -> None:
        """Add a variable that is true if any parent is. A variable's second state means true."""
        self._add_gate(Operation.MAX, name, parents, states)

    def add_and(self, name: str, parents: Sequence[str], *, states: Labels = 2) -> None:
        """Add a variable that is true if all its parents are."""
        self._add_gate(Operation.MIN, name, parents, states)

    def add_parity(self, name: str, parents: Sequence[str], *, states: Labels = 2) -> None:
        """Add a variable that is true if an odd number of its parents are."""
        self._add_gate(Operation.XOR, name, parents, states)

    def do(self, interventions: Mapping[str, object]) -> Self:
        """A new network in which each variable given has no parents and is surely in that state.

        The other tables are shared with this network, which stays as it is.
        """
        if not isinstance(interventions, Mapping):
            raise EvidenceError('do takes a dict of labels, such as {"sprinkler": "on"}.')
        network = self._copy()
        for key, label in interventions.items():
            name = self.variables[self.position(key)]
            if (index := state_index(name, self._states[name], label)) != UNOBSERVED:
                device = self._factors[name].source.device
                table = torch.zeros(len(self._states[name]), dtype=torch.float64, device=device)
                table[index] = 1
                network._attach(name, Factor((name,), table, conditional=True))
        return network

    @classmethod
    def from_nodes(cls, nodes: Iterable[Node]) -> Self:
        """A network whose variables keep the order given, in which parents may follow children."""
        network = cls()
        nodes = list(nodes)
        for node in nodes:
            require_option("Each node", node, isinstance(node, Node), "a tb.Node")
            network._declare(node.name, network._new_labels(node.name, node.states))
        for node in nodes:
            network._attach(node.name, _conditional(node, network._states))
        if cycle := find_cycle(network._parents):
            raise ModelError(f"The network has a cycle: {' -> '.join(cycle)}.")
        return network

    def _new_labels(self, name: str, states: Labels) -> tuple[str, ...]:
        labels = state_labels(name, states)
        if name in self._states:
            raise ModelError(f"The network already has a variable {name}.")
        return labels

    def _states_with(self, name: str, states: Labels) -> States:
        labels = self._new_labels(name, states)
        return ChainMap(self._states, {name: labels})

    def _add_gate(
        self, operation: Operation, name: str, parents: Sequence[str], states: Labels
    ) -> None:
        known = self._states_with(name, states)
        scope = _family(name, parents, known)
        factor = gate_factor(Rule(operation), scope, known, f"The gate {name}")
        self._append(factor._replace(conditional=True), known)

    def _append_noisy(
        self, scope: tuple[str, ...], recipe: partial[torch.Tensor], known: States
    ) -> None:
        parameters, rule = recipe(), Rule(Operation.MAX, noisy=True)
        source = self._tied_source(recipe.args, parameters.detach())
        factor = Factor(scope, source, conditional=True, rule=rule)
        if parameters.requires_grad:
            factor = factor._replace(recipe=recipe)
        check_factor(scope[-1], factor, known)
        self._append(factor, known)

    def _tied_source(self, arguments: tuple[Any, ...], parameters: torch.Tensor) -> torch.Tensor:
        """Noisy nodes made from the same tensors, with equal parameters, share one table."""
        parts = [p for a in arguments for p in (a if isinstance(a, list | tuple) else [a])]
        if not (tensors := frozenset(p for p in parts if isinstance(p, torch.Tensor))):
            return parameters
        earlier = self._noisy_sources.setdefault(tensors, [])
        source = next((source for source in earlier if source.equal(parameters)), None)
        if source is None:
            earlier.append(source := parameters)
        return source

    def _append(self, factor: Factor, known: States) -> None:
        name = factor.scope[-1]
        self._attach(name, factor)
        self._declare(name, tuple(known[name]))

    def _attach(self, name: str, factor: Factor) -> None:
        self._parents[name] = factor.scope[:-1]
        self._store(name, factor)


def _family(name: str, parents: Sequence[str], states: States) -> tuple[str, ...]:
    parents = checked_scope(parents, states, f"The parents of {name}")
    if name in parents:
        raise ModelError(f"The network has a cycle: {name} -> {name}.")
    return (*parents, name)


def _conditional(node: Node, states: States) -> Factor:
    scope = _family(node.name, node.parents, states)
    table = as_table(node.table, describe_table(node.name, scope))
    factor = Factor(scope, table, conditional=True, normalize=node.normalize, rule=node.rule)
    check_factor(node.name, factor, states)
    return factor
