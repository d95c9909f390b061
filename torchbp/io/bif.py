"""The Bayesian Interchange Format, in the dialects that real tools write."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, product
from math import prod
from typing import NamedTuple

import numpy as np

from torchbp.errors import listed
from torchbp.io.draft import Draft
from torchbp.io.export import as_bayesian, row_texts
from torchbp.io.source import Source, line_ends
from torchbp.io.statements import CLOSE, start_of, statement_pattern
from torchbp.models import BayesianNetwork, Model
from torchbp.models.factor import States

# A quote opens a string only at the start of a word, and is doubled inside one.
_QUOTED = r'"(?<!\w")(?:[^"]++|"")*+"'
_TEXT = rf'(?:[^{{}};"]++|{_QUOTED}|")*+'
_NUMBERS = r"(?P<numbers>(?-i:[-+.,0-9eE \s]*+))"

_STRING_OR_COMMENT = re.compile(rf"{_QUOTED}|/(?<!\w:/)/[^\r\n]*+|/\*(?s:.*?)(?:\*/|\Z)")
_WORD = re.compile(rf"{_QUOTED}|[^\s,]++")
_STATE = re.compile(rf"{_QUOTED}|[^\s,]++(?:[ \t]++[^\s,]++)*+")
_NAME = re.compile(rf"{_QUOTED}|[^\s,|]++")
_PHRASE = re.compile(rf"{_QUOTED}|[^\s,|]++(?:[ \t]++[^\s,|]++)*+")
_KEYWORDS = "default|discrete|network|probability|property|table|type|variable"
_PLAIN = re.compile(rf"(?!(?:{_KEYWORDS})$)[A-Za-z_][A-Za-z0-9_]*|[0-9]+")
_LIST = rf"\((?P<list>(?:[^(){{}};\"]++|{_QUOTED}|\([^(){{}};]*+\)|\")*+)\)"

_BLOCK = statement_pattern(
    rf"(?P<keyword>network|variable)\b(?P<name>{_TEXT})\{{"
    rf"|probability\s*+{_LIST}\s*+\{{|\Z"
)
_TYPE = statement_pattern(
    r"type\s++discrete\s*+(?:\[\s*+(?P<count>[0-9]{1,9})\s*+\])?\s*+"
    rf"\{{(?P<list>{_TEXT})\}}"
)
_ROW = statement_pattern(rf"(?:{_LIST}|(?P<keyword>table|default)\b){_NUMBERS}")
# A property that lacks its semicolon ends at the next line that starts a statement.
_PROPERTY = statement_pattern(
    rf"property\b(?P<text>(?:{_QUOTED}|\{{[^{{}}\r\n]*+\}}|[^;}}\r\n]"
    rf"|[\r\n]\s*+(?!\(|(?:{_KEYWORDS})\b))*+)"
)
_OTHER_TYPE = statement_pattern(r"type\s++(?!discrete)(?P<kind>\w++)")
_FUNCTION = re.compile(r'[\s"]*+function[\s=]++(?P<name>\w++)', re.IGNORECASE)


class _Block(NamedTuple):
    """A network, variable or probability block, with its statements other than properties."""

    head: re.Match[str]
    statements: list[re.Match[str]]

    @property
    def offset(self) -> int:
        return start_of(self.head)


def read_bif(source: Source) -> BayesianNetwork:
    if "//" in source.text or "/*" in source.text:
        source.text = _STRING_OR_COMMENT.sub(_without_comment, source.text)
    variables, probabilities = _blocks(source)
    if not variables:
        raise source.unexpected(len(source.text), "a variable")

    draft = Draft(source, "probability block")
    for block in variables:
        _declare(draft, block)
    for block in probabilities:
        offset = block.offset
        name, *parents = _scope(source, block, draft.states)
        shape = draft.reserve(offset, name, parents)
        draft.define(offset, name, parents, _table(draft, block, name, parents, shape))
    return draft.network()


def _without_comment(match: re.Match[str]) -> str:
    """A string as it is, or the line ends of a comment, so that lines keep their numbers."""
    text = match[0]
    return text if text.startswith('"') else " " + line_ends(text)


def _blocks(source: Source) -> tuple[list[_Block], list[_Block]]:
    """The variable blocks and the probability blocks, which may come in any order."""
    variables: list[_Block] = []
    probabilities: list[_Block] = []
    offset = 0
    while head := _BLOCK.match(source.text, offset):
        block = _Block(head, [])
        if head["list"] is not None:
            offset = _read_body(source, block, _ROW, 'a row of numbers or "}"')
            probabilities.append(block)
        elif head["keyword"] is None:
            return variables, probabilities
        elif head["keyword"].lower() == "variable":
            offset = _read_body(source, block, _TYPE, '"type discrete [ n ] { states }" or "}"')
            variables.append(block)
        else:
            offset = _read_body(source, block, None, 'a property or "}"')
    raise source.unexpected(offset, '"variable name {" or "probability ( names ) {"')


def _read_body(source: Source, block: _Block, kind: re.Pattern[str] | None, wanted: str) -> int:
    """Collect the statements of `block`, and return the offset after its closing brace."""
    text, offset = source.text, block.head.end()
    while True:
        if kind and (match := kind.match(text, offset)):
            block.statements.append(match)
        elif match := CLOSE.match(text, offset):
            return match.end()
        elif kind is _TYPE and (match := _OTHER_TYPE.match(text, offset)):
            name = _unquoted(block.head["name"].strip())
            raise source.unsupported(start_of(match), name, match["kind"])
        elif not (match := _PROPERTY.match(text, offset)):
            raise source.unexpected(offset + text.startswith(";", offset), wanted)
        elif kind is _ROW and (function := _FUNCTION.match(match["text"])):
            cause = f'"function {function["name"]}" is not supported. Save the full table instead.'
            raise source.error(start_of(match), cause)
        offset = match.end()


def _unquoted(word: str) -> str:
    is_quoted = len(word) > 1 and word[0] == word[-1] == '"'
    return word[1:-1].replace('""', '"') if is_quoted else word


def _labels(text: str, count: int) -> list[str]:
    """`count` states. Commas are optional, unless a state without quotes holds a space."""
    if '"' not in text and len(words := text.replace(",", " ").split()) == count:
        return words
    words = _WORD.findall(text)
    return list(map(_unquoted, words if len(words) == count else _STATE.findall(text)))


def _declare(draft: Draft, block: _Block) -> None:
    source = draft.source
    name = _unquoted(block.head["name"].strip())
    if len(block.statements) != 1:
        raise source.error(block.offset, f'{name} needs exactly one "type discrete" line.')
    (declaration,) = block.statements
    offset, text = start_of(declaration), declaration["list"]
    count = int(declaration["count"] or len((_STATE if "," in text else _WORD).findall(text)))
    labels = _labels(text, count)
    if len(labels) != count:
        raise source.error(offset, f"{name} declares {count:,} states but lists {len(labels):,}.")
    draft.declare(offset, name, labels)


def _scope(source: Source, block: _Block, states: States) -> Sequence[str]:
    """The child and then its parents. Names without quotes may hold spaces where declared so."""
    text = block.head["list"]
    for pattern in (_PHRASE, _NAME):
        names = pattern.findall(text)
        if '"' in text:
            names = list(map(_unquoted, names))
        if all(map(states.__contains__, names)):
            break
    if not names:
        raise source.error(block.offset, "The probability block names no variable.")
    return names


def _table(
    draft: Draft, block: _Block, name: str, parents: Sequence[str], shape: Sequence[int]
) -> np.ndarray:
    """The table of a probability block: `[states of each parent..., states]`."""
    source, states = draft.source, draft.states
    row_count, width = prod(shape[:-1]), shape[-1]
    if parents and len(block.statements) == row_count:
        with suppress(KeyError, ValueError):
            return _regular_table(block, [states[parent] for parent in parents], shape)
    indices = [{label: i for i, label in enumerate(states[parent])} for parent in parents]
    rows: dict[int | None, list[float]] = {}  # By row number, with the default row under None.
    for statement in block.statements:
        labels, keyword, text = statement.group("list", "keyword", "numbers")
        offset = start_of(statement)
        if not keyword:
            row = _row_number(source, statement, parents, indices)
        elif keyword.lower() == "default":
            row = None
        elif len(block.statements) == 1:
            return source.table(offset, text, name, shape, child_slowest=bool(parents))
        else:
            raise source.error(block.offset, f'{name} has other rows beside its "table" line.')
        if row in rows:
            cause = f"{name} has a second row for ({keyword or labels.strip()})."
            raise source.error(offset, cause)
        rows[row] = source.numbers(offset, text, name, width)

    if default := rows.pop(None, None):
        table = np.tile(default, (row_count, 1))
        for row, numbers in rows.items():
            table[row] = numbers
        return table.reshape(shape)
    try:
        return np.array([rows[row] for row in range(row_count)]).reshape(shape)
    except KeyError as missing:
        labels = next(islice(product(*(states[p] for p in parents)), missing.args[0], None))
        lacking = f"row for ({', '.join(labels)})" if parents else "table"
        raise source.error(block.offset, f"{name} has no {lacking}.") from None


def _regular_table(
    block: _Block, parent_labels: Sequence[Sequence[str]], shape: Sequence[int]
) -> np.ndarray:
    """A shortcut for rows that are all spelled "(a, b)", as most are. It raises on any others."""
    texts = {row["list"]: row["numbers"] for row in block.statements}
    keys = map(", ".join, product(*parent_labels))
    rows = [texts.pop(key).replace(",", " ").split(None, shape[-1]) for key in keys]
    return np.array(rows, np.float64).reshape(shape)


def _row_number(
    source: Source, row: re.Match[str], parents: Sequence[str], indices: Sequence[dict[str, int]]
) -> int:
    labels = _labels(row["list"], len(parents))
    if len(labels) != len(parents):
        cause = f"The row needs one state for each parent: {listed(parents) or 'there is none'}."
        raise source.error(start_of(row), cause)
    number = 0
    try:
        for axis, index in enumerate(indices):
            number = number * len(index) + index[labels[axis]]
    except KeyError:
        raise source.unknown_state(start_of(row), labels[axis], parents[axis], index) from None
    return number


def write_bif(model: Model) -> Iterator[str]:
    """The text of a BIF file, in pieces."""
    network = as_bayesian(model, "BIF")
    words = {name: [_word(label) for label in labels] for name, labels in network.states.items()}
    yield "network unknown {\n}\n"
    for name, labels in words.items():
        yield f"variable {_word(name)} {{\n"
        yield f"  type discrete [ {len(labels)} ] {{ {', '.join(labels)} }};\n}}\n"
    for name, parents in network.parents.items():
        rows = row_texts(network, name, separator=", ")
        given = f" | {', '.join(map(_word, parents))}" if parents else ""
        yield f"probability ( {_word(name)}{given} ) {{\n"
        for combination, row in zip(product(*(words[p] for p in parents)), rows, strict=True):
            head = f"({', '.join(combination)})" if parents else "table"
            yield f"  {head} {row};\n"
        yield "}\n"


def _word(name: str) -> str:
    return name if _PLAIN.fullmatch(name) else '"' + name.replace('"', '""') + '"'
