"""XDSL, the format of GeNIe and SMILE."""

import re
from collections.abc import Iterator, Sequence
from graphlib import TopologicalSorter
from math import prod
from urllib.parse import quote, unquote

import numpy as np

from torchbp.io.draft import Draft, filled_labels
from torchbp.io.export import as_bayesian, row_texts
from torchbp.io.identifiers import NAME_ATTRIBUTE, identifiers, true_name
from torchbp.io.xml_tree import DECLARATION, Document, Element
from torchbp.models import BayesianNetwork, Model
from torchbp.models.factor import ROW_TOLERANCE
from torchbp.models.rules import Operation, Rule

# GeNIe wants identifiers for states too, and parents before children. These node properties keep
# the true labels and the model's own order.
_STATES_PROPERTY = "torchbp_states"
_POSITION_PROPERTY = "torchbp_position"

# aGrUM, in the releases up to 3.3, lists parents in the reverse of the order that its tables use.
_REVERSING_WRITER = re.compile(r"aGrUM (?:[0-2]\.|3\.[0-3]\b)")

# GeNIe puts the strongest state first, so the strongest effect has the least index.
_NOISY_MAX = Rule(Operation.MIN, noisy=True)


def read_xdsl(document: Document) -> BayesianNetwork:
    if dynamic := document.root.all("dynamic"):
        raise document.error(dynamic[0].line, "A <dynamic> network is not supported. Unroll it.")
    # Submodels only group nodes on the screen: <nodes> lists those of all of them.
    nodes = document.only(document.root, "nodes").children
    draft = Draft(document, "node")
    names, positions = {}, {}
    for node in nodes:
        identifier = node.attributes.get("id", "")
        if node.tag not in _TABLE_READERS:
            raise document.unsupported(node.line, identifier, node.tag)
        properties = {item.attributes.get("id"): item.text for item in node.all("property")}
        draft.declare(node.line, identifier, _labels(node, properties.get(_STATES_PROPERTY)))
        stored = properties.get(NAME_ATTRIBUTE)
        names[identifier] = true_name(identifier, stored and unquote(stored))
        position = properties.get(_POSITION_PROPERTY, "")
        positions[identifier] = (not position, len(position), position)  # Sorts digits as numbers.

    reverse = _has_reversed_parents(document)
    for node, identifier in zip(nodes, names, strict=True):
        parents = [parent for element in node.all("parents") for parent in element.text.split()]
        if reverse:
            parents.reverse()
        rule = _NOISY_MAX if node.tag == "noisymax" else None
        shape = draft.reserve(node.line, identifier, parents, rule)
        table = _TABLE_READERS[node.tag](document, node, identifier, shape)
        draft.define(node.line, identifier, parents, table, rule)
    return draft.network({key: names[key] for key in sorted(names, key=positions.__getitem__)})


def _has_reversed_parents(document: Document) -> bool:
    return any(
        _REVERSING_WRITER.match(genie.attributes.get("app", ""))
        for extensions in document.root.all("extensions")
        for genie in extensions.all("genie")
    )


def _state_ids(node: Element) -> Sequence[str]:
    return filled_labels([state.attributes.get("id", "") for state in node.all("state")])


def _labels(node: Element, stored: str | None) -> Sequence[str]:
    ids = _state_ids(node)
    if stored is None or stored.count(",") + 1 != len(ids):
        return ids
    return list(map(true_name, ids, map(unquote, stored.split(","))))


def _cpt(document: Document, node: Element, name: str, shape: list[int]) -> np.ndarray:
    numbers = document.only(node, "probabilities")
    return document.table(numbers.line, numbers.text, name, shape)


def _deterministic(document: Document, node: Element, name: str, shape: list[int]) -> np.ndarray:
    element = document.only(node, "resultingstates")
    rows = prod(shape[:-1])
    outcomes = element.text.split(maxsplit=rows)
    if len(outcomes) != rows:
        cause = f"{name} needs {rows:,} resulting states, one for each row of its table."
        raise document.error(element.line, cause)
    indices = {state: index for index, state in enumerate(_state_ids(node))}
    try:
        columns = np.array([indices[outcome] for outcome in outcomes])
    except KeyError as unknown:
        raise document.unknown_state(element.line, unknown.args[0], name, indices) from None
    table = np.zeros((rows, shape[-1]))
    table[np.arange(rows), columns] = 1
    return table.reshape(shape)


def _noisy_max(document: Document, node: Element, name: str, shape: list[int]) -> np.ndarray:
    *sizes, width = shape
    element = document.only(node, "parameters")
    rows = document.table(element.line, element.text, name, [sum(sizes) + 1, width])
    if not ((rows >= 0) & (rows < 2)).all() or (abs(rows.sum(-1) - 1) > ROW_TOLERANCE).any():
        cause = f"Each row of the parameters of {name} must be {width} probabilities that sum to 1."
        raise document.error(element.line, cause)
    starts = np.cumsum(sizes, dtype=int)
    *effects, leak = np.split(rows / rows.sum(-1, keepdims=True), starts)
    if node.all("strengths"):
        element = document.only(node, "strengths")
        strengths = document.table(element.line, element.text, name, [sum(sizes)])
        for axis, states in enumerate(np.split(strengths, starts)[:-1]):
            if sorted(states) != list(range(len(states))):
                cause = f"The strengths of {name} must list the states of each parent once."
                raise document.error(element.line, cause)
            effects[axis] = effects[axis][np.argsort(states)]
    return np.concatenate([*effects, leak])


_TABLE_READERS = {"cpt": _cpt, "deterministic": _deterministic, "noisymax": _noisy_max}


def write_xdsl(model: Model) -> Iterator[str]:
    """The text of an XDSL file, in pieces."""
    network = as_bayesian(model, "XDSL")
    ids = identifiers(network.variables)
    order = _parents_first(network)
    reordered = order != network.variables
    yield f'{DECLARATION}<smile version="1.0" id="unknown">\n<nodes>\n'
    for name in order:
        state_ids = identifiers(network.states[name])
        yield f'<cpt id="{ids[name]}">\n'
        yield from (f'  <state id="{state}" />\n' for state in state_ids.values())
        if parents := network.parents[name]:
            yield f"  <parents>{' '.join(ids[parent] for parent in parents)}</parents>\n"
        yield f"  <probabilities>{' '.join(row_texts(network, name))}</probabilities>\n"
        if ids[name] != name:
            yield _property(NAME_ATTRIBUTE, name)
        if any(label != state for label, state in state_ids.items()):
            yield _property(_STATES_PROPERTY, *state_ids)
        if reordered:
            yield _property(_POSITION_PROPERTY, str(network.position(name)))
        yield "</cpt>\n"
    yield "</nodes>\n</smile>\n"


def _parents_first(network: BayesianNetwork) -> tuple[str, ...]:
    """The variables in their own order if that puts parents first, else in one that does."""
    position, parents = network.position, network.parents
    if all(position(parent) < position(name) for name in parents for parent in parents[name]):
        return network.variables
    return tuple(TopologicalSorter(parents).static_order())


def _property(key: str, *values: str) -> str:
    return f'  <property id="{key}">{",".join(map(quote, values))}</property>\n'
