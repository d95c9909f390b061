"""The NET language of Hugin, which SamIam, GeNIe, UnBBayes and bnlearn write too."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from torchbp.io.draft import Draft, filled_labels
from torchbp.io.export import as_bayesian, row_texts
from torchbp.io.identifiers import NAME_ATTRIBUTE, identifiers, true_name
from torchbp.io.source import MOST_DEPTH, Source
from torchbp.io.statements import CLOSE, start_of, statement_pattern
from torchbp.models import BayesianNetwork, Model
from torchbp.models.factor import ROW_TOLERANCE

# Some tools escape nothing, so `\";` at the end of a line closes a string, as after a folder.
_INSIDE_STRING = r'(?:[^"\\]++|\\(?=";[ \t]*+[\r\n])|\\.)*+'
_STRING = rf'"{_INSIDE_STRING}"'
_NAME = rf'(?:{_STRING}|[^\s(){{}}|=;:,"]++)'

_STRING_OR_COMMENT = re.compile(rf'("{_INSIDE_STRING}"?)|%[^\r\n]*+', re.DOTALL)
_WORD = re.compile(rf'{_STRING}|[^\s,"]++', re.DOTALL)
_CLASS = statement_pattern(rf"class\s++{_NAME}\s*+\{{")
_HEAD = statement_pattern(
    rf"(?:net(?:\s++{_NAME})?+"
    rf"|potential\s*+\((?P<children>(?:[\s,]*+{_NAME})*+)\s*+"
    rf"(?:\|(?P<parents>(?:[\s,]*+{_NAME})*+)\s*+)?+\)"
    rf"|(?:(?:discrete|chance)\s++)*+node\s++(?P<node>{_NAME}))\s*+\{{"
)
_OTHER_NODE = statement_pattern(
    r"(?:discrete\s++)?+(?P<kind>continuous|decision|utility|function|instance|temporal)\s++"
    rf"(?:node\s++)?(?P<name>{_NAME})"
)
# Only states without quotes and expressions hold "=", so elsewhere it shows a missing semicolon.
_ASSIGNMENT = r"(?P<key>{})\s*+=\s*+(?P<value>{})\s*+(?:;|(?=\}}))"
_STATES = statement_pattern(
    _ASSIGNMENT.format("states", rf'\((?:{_STRING}|[^)"{{}}]++|\)(?!\s*+(?:[;}}]|\w++\s*+=)))*+\)')
)
_EXPRESSIONS = statement_pattern(_ASSIGNMENT.format("model_data", rf'(?:{_STRING}|[^;"{{}}]++)*+'))
_ATTRIBUTE = statement_pattern(_ASSIGNMENT.format(r"[\w.-]++", rf'(?:{_STRING}|[^;"{{}}=]++)*+'))
_END = statement_pattern(r"\Z")

_ESCAPES = {"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
_ESCAPED = str.maketrans(_ESCAPES)
_UNESCAPED = {escape: character for character, escape in _ESCAPES.items()}


class _Block(NamedTuple):
    """A node or a potential, with its attributes by lower-case name."""

    head: re.Match[str]
    attributes: dict[str, re.Match[str]]

    @property
    def offset(self) -> int:
        return start_of(self.head)

    def words(self, key: str) -> list[str]:
        """The items of an attribute, which is a list or a single value. Empty if it is absent."""
        value = self.attributes[key]["value"].strip() if key in self.attributes else ""
        return _words(value[1:-1] if value.startswith("(") else value)


def read_net(source: Source) -> BayesianNetwork:
    if "%" in source.text:
        source.text = _STRING_OR_COMMENT.sub(r"\1", source.text)
    blocks = list(_blocks(source))
    draft = Draft(source, "potential")
    names = {}
    for block in blocks:
        if block.head["node"]:
            identifier = _unquoted(block.head["node"])
            draft.declare(block.offset, identifier, _labels(block))
            names[identifier] = true_name(identifier, next(iter(block.words(NAME_ATTRIBUTE)), None))
    for block in blocks:
        if block.head["children"] is not None:
            children, parents = _words(block.head["children"]), _words(block.head["parents"] or "")
            if len(children) != 1:
                cause = f'A potential needs one node before "|", but has {len(children)}.'
                raise source.error(block.offset, cause)
            (name,) = children
            shape = draft.reserve(block.offset, name, parents)
            draft.define(block.offset, name, parents, _table(source, block, name, shape))
    return draft.network(names)


def _blocks(source: Source) -> Iterator[_Block]:
    """The blocks of a network, or of one class that holds no instance of another."""
    text = source.text
    in_class = _CLASS.match(text)
    offset = in_class.end() if in_class else 0
    while not (end := (CLOSE if in_class else _END).match(text, offset)):
        if head := _HEAD.match(text, offset):
            block = _Block(head, {})
            offset = _read_body(source, block)
            yield block
        elif other := _OTHER_NODE.match(text, offset):
            raise source.unsupported(start_of(other), other["name"], other["kind"])
        elif in_class and (attribute := _attribute(source, offset, _ATTRIBUTE)):
            offset = attribute.end()
        else:
            raise source.unexpected(offset, '"net {", "node name {" or "potential ( names ) {"')
    if not _END.match(text, end.end()):
        raise source.unexpected(end.end(), "one class and then the end of the file")


def _read_body(source: Source, block: _Block) -> int:
    """Collect the attributes of `block`, and return the offset after its closing brace."""
    offset = block.head.end()
    while not (close := CLOSE.match(source.text, offset)):
        if not (attribute := _attribute(source, offset, _STATES, _EXPRESSIONS, _ATTRIBUTE)):
            raise source.unexpected(offset, '"name = value;" or "}"')
        key, offset = attribute["key"].lower(), attribute.end()
        if key in ("states", "data") and key in block.attributes:
            raise source.error(start_of(attribute), f'The block has "{key}" twice.')
        block.attributes[key] = attribute
    return close.end()


def _attribute(source: Source, offset: int, *patterns: re.Pattern[str]) -> re.Match[str] | None:
    for pattern in patterns:
        if match := pattern.match(source.text, offset):
            if match["value"].count("(") > MOST_DEPTH:
                source.check_depth(start_of(match), _depth(match["value"]))
            return match
    return None


def _depth(value: str) -> int:
    """How deep the parentheses outside the strings of `value` nest."""
    characters = np.frombuffer(_STRING_OR_COMMENT.sub("", value).encode(), np.uint8)
    steps = (characters == ord("(")).view(np.int8) - (characters == ord(")")).view(np.int8)
    return int(steps[steps != 0].cumsum(dtype=np.int32).max(initial=0))


def _words(text: str) -> list[str]:
    return list(map(_unquoted, _WORD.findall(text)))


def _unquoted(word: str) -> str:
    if not word.startswith('"'):
        return word
    return re.sub(r"\\.", lambda escape: _UNESCAPED.get(escape[0], escape[0]), word[1:-1])


def _labels(node: _Block) -> Sequence[str]:
    """Hugin leaves the labels of numbered, interval and boolean nodes empty."""
    subtype, values = node.words("subtype"), node.words("state_values")
    if subtype == ["interval"]:
        values = [f"{low} - {high}" for low, high in pairwise(values)]
    elif subtype == ["boolean"]:
        values = ["false", "true"]
    return filled_labels(node.words("states"), values) or values


def _table(source: Source, potential: _Block, name: str, shape: list[int]) -> np.ndarray:
    """The CPT `[states of each parent..., states]`, from rows that may be weights."""
    if not potential.attributes:
        return np.full(shape, 1 / shape[-1])  # The language fills an empty potential with ones.
    if "data" not in potential.attributes:
        cause = f'The potential of {name} has no "data".'
        if "model_data" in potential.attributes:
            cause += ' Expressions in "model_data" are not supported: generate the table in Hugin.'
        raise source.error(potential.offset, cause)
    data = potential.attributes["data"]
    offset, text = start_of(data), data["value"]
    if text.count("(") != text.count(")"):
        raise source.error(offset, f"The parentheses in the data of {name} do not match.")
    table = source.table(offset, text.replace("(", " ").replace(")", " "), name, shape)
    with np.errstate(all="ignore"):
        sums = table.sum(-1, keepdims=True)
        # Probabilities stay as written, and rows without a positive sum are left to be refused.
        if (abs(sums - 1) > ROW_TOLERANCE).any():
            np.divide(table, sums, out=table, where=sums > 0)
    return table


def write_net(model: Model) -> Iterator[str]:
    """The text of a NET file, in pieces."""
    network = as_bayesian(model, "NET")
    ids = identifiers(network.variables)
    yield "net\n{\n  node_size = (80 40);\n}\n"
    for name, labels in network.states.items():
        yield f"node {ids[name]}\n{{\n  states = ({' '.join(map(_string, labels))});\n"
        if ids[name] != name:
            yield f"  label = {_string(name)};\n  {NAME_ATTRIBUTE} = {_string(name)};\n"
        yield "}\n"
    for name, parents in network.parents.items():
        given = f" | {' '.join(ids[parent] for parent in parents)}" if parents else ""
        yield f"potential ({ids[name]}{given})\n{{\n  data ="
        sizes = [len(network.states[parent]) for parent in parents]
        spans = [prod(sizes[axis:]) for axis in range(len(sizes) + 1)]  # Rows in each parenthesis.
        for index, row in enumerate(row_texts(network, name)):
            opening = "(" * sum(index % span == 0 for span in spans)
            closing = ")" * sum((index + 1) % span == 0 for span in spans)
            yield f"\n    {opening:>{len(spans)}}{row}{closing}"
        yield ";\n}\n"


def _string(text: str) -> str:
    return f'"{text.translate(_ESCAPED)}"'
