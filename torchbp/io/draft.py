"""A Bayesian network in the course of being read, with the place of each part in its file."""

import re
from collections.abc import Sequence

import numpy as np

from torchbp.errors import ModelError
from torchbp.io.source import Source
from torchbp.models import BayesianNetwork, Node
from torchbp.models.factor import Factor, as_table, check_factor
from torchbp.models.model import checked_scope, state_labels
from torchbp.models.rules import Rule


class Draft:
    """Variables are declared first, under the names by which the file refers to them."""

    def __init__(self, source: Source, definition: str) -> None:
        """`definition` is the format's word for what gives a variable its parents and table."""
        self.source = source
        self.states: dict[str, tuple[str, ...]] = {}
        self._definition = definition
        self._nodes: dict[str, Node] = {}
        self._offsets: dict[str, int] = {}  # Of the declaration, and later of the definition.

    def declare(self, offset: int, name: str, labels: Sequence[str]) -> None:
        if name in self.states:
            raise self.source.error(offset, f"The variable {name} is declared twice.")
        if not (name and labels and len(set(labels)) == len(labels)):
            with self.source.blame(offset):
                state_labels(name, labels)
        self.states[name] = tuple(labels)
        self._offsets[name] = offset

    def reserve(
        self, offset: int, name: str, parents: Sequence[str], rule: Rule | None = None
    ) -> list[int]:
        """The shape of the CPT of `name`, if its variables exist and the limits leave room."""
        if name in self._nodes:
            raise self.source.error(offset, f"{name} has a second {self._definition}.")
        scope = {*parents, name}
        if len(scope) <= len(parents) or not self.states.keys() >= scope:
            with self.source.blame(offset):
                checked_scope((name, *parents), self.states, f"The names in the {self._definition}")
        shape = [len(self.states[variable]) for variable in (*parents, name)]
        self.source.reserve(offset, shape if rule is None else rule.parameter_shape(shape))
        return shape

    def define(
        self,
        offset: int,
        name: str,
        parents: Sequence[str],
        table: np.ndarray,
        rule: Rule | None = None,
    ) -> None:
        """`table` is `[states of each parent..., states]`, or the parameters of `rule`."""
        self._nodes[name] = Node(name, self.states[name], table, parents, rule=rule)
        self._offsets[name] = offset

    def network(self, names: dict[str, str] | None = None) -> BayesianNetwork:
        """The finished network. `names` gives every variable another name, and its place."""
        if not self.states:
            raise self.source.error(0, "The file declares no variable.")
        try:
            nodes = [self._nodes[name] for name in names or self.states]
        except KeyError as missing:
            (name,) = missing.args
            cause = f"{name} has no {self._definition}."
            raise self.source.error(self._offsets[name], cause) from None
        if names:
            nodes = [
                node._replace(name=names[node.name], parents=[names[p] for p in node.parents])
                for node in nodes
            ]
        try:
            return BayesianNetwork.from_nodes(nodes)
        except ModelError as error:
            raise self.source.error(*self._fault(str(error))) from None

    def _fault(self, message: str) -> tuple[int, str]:
        """The offset and cause of what the model refuses: a table, or else a cycle."""
        for name, node in self._nodes.items():
            scope, table = (*node.parents, name), as_table(node.table, name)
            factor = Factor(scope, table, conditional=True, rule=node.rule)
            try:
                check_factor(name, factor, self.states)
            except ModelError as error:
                # The advice on axes and keywords is for tables that are written in Python.
                return self._offsets[name], re.sub(" over the states of .*", ".", str(error))
        last_of_cycle = message.rpartition(" -> ")[2].removesuffix(".")
        return self._offsets.get(last_of_cycle, 0), message


def filled_labels(labels: Sequence[str], defaults: Sequence[str] = ()) -> Sequence[str]:
    """`labels`, with `defaults` or else positions for the empty ones if those would collide."""
    if labels.count("") < 2:
        return labels
    if len(defaults) != len(labels):
        defaults = [str(position) for position in range(len(labels))]
    return [label or default for label, default in zip(labels, defaults, strict=True)]
