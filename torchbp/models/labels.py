"""Matching one label, as a user wrote it, to a variable's state."""

import re
import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import cached_property
from unicodedata import normalize

import numpy as np
import torch

from torchbp.errors import EvidenceError, listed, quoted

UNOBSERVED = -1

# Up to this many states, a scan finds an exact label sooner than an index can be fetched.
_FEW_STATES = 16
_MOST_INDICES = 4096
_NUMERAL = re.compile(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf(inity)?)", re.I)
_NUMBER_TYPES = (int, float, Decimal, np.integer, np.floating)


def state_index(name: str, states: Sequence[str], label: object, place: str = "") -> int:
    """The index of the state that `label` names, or `UNOBSERVED` for a null.

    An exact match wins. Failing that, a number matches the one state that spells its value, and
    anything else the one state that differs only in case, surrounding space and the
    composition of accents.
    `place`, such as "Case 3: ", leads the message of the `EvidenceError` raised otherwise.
    """
    if type(label) is str and len(states) <= _FEW_STATES and label in states:
        return states.index(label)
    if is_null(label):
        return UNOBSERVED
    if isinstance(label, torch.Tensor):
        raise EvidenceError(
            f"{place}{name} is given a torch tensor where a label belongs. Tensors hold state "
            "indices: pass one tensor for all the cases, or labels only."
        )
    if isinstance(label, np.ndarray) and label.ndim == 0:
        return state_index(name, states, label[()], place)
    if isinstance(label, bytes):
        label = label.decode(errors="replace")
    matches = _index_of(states).matches(label)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise EvidenceError(
            f"{place}{quoted(label)} is ambiguous as a state of {name}: it matches "
            f"{listed([quoted(states[match]) for match in matches])}. Spell one of them exactly."
        )
    raise EvidenceError(
        f"{place}{quoted(label)} is not a state of {name}. Its states are {listed(states)}."
    )


def names_a_state(states: Sequence[str], text: str) -> bool:
    """Whether `text` matches any of the states, exactly or not."""
    return bool(_index_of(states).matches(text))


def is_null(label: object) -> bool:
    if label is None or label is np.ma.masked:
        return True
    if isinstance(label, float | np.floating | np.datetime64 | np.timedelta64):
        return bool(label != label)
    if isinstance(label, Decimal):
        return label.is_nan()
    pandas = sys.modules.get("pandas")
    return pandas is not None and (label is pandas.NA or label is pandas.NaT)


class _StateIndex:
    """A variable's states by spelling and by value. Each table is built on first use."""

    def __init__(self, states: Sequence[str]) -> None:
        self.states = states

    def matches(self, label: object) -> Sequence[int]:
        """The states that fit `label` best."""
        # `str` of a string enumeration gives the member's name, where its value is meant.
        text = str.__str__(label) if isinstance(label, str) else str(label)
        if text in self._exact:
            return (self._exact[text],)
        if isinstance(label, _NUMBER_TYPES) and not isinstance(label, bool):
            return self._numeric_matches(label, text)
        if (composed := normalize("NFC", text)) in self._exact:
            return (self._exact[composed],)
        return self._folded.get(fold(text), ())

    def _numeric_matches(self, number: object, text: str) -> Sequence[int]:
        # A float prints its shortest form, so that 0.1 is one tenth in float32 too.
        value = Decimal(int(number)) if isinstance(number, int) else _value(text)
        equal = self._numeric.get(value, [])
        # An integer column turns to floats when it gains a null, and must keep its meaning.
        plain = [i for i in equal if self.states[i] == text.removesuffix(".0")]
        return plain or equal

    @cached_property
    def _exact(self) -> dict[str, int]:
        return {state: index for index, state in enumerate(self.states)}

    @cached_property
    def _folded(self) -> dict[Hashable, list[int]]:
        return _grouped(self.states, fold)

    @cached_property
    def _numeric(self) -> dict[Hashable, list[int]]:
        return _grouped(self.states, _value)


def fold(text: str) -> str:
    """What an inexact match compares. macOS writes an accent apart from its letter."""
    spaced = text.strip().replace("\N{NO-BREAK SPACE}", " ")
    return normalize("NFC", normalize("NFD", spaced).casefold())


def _value(text: str) -> Decimal | None:
    """The number that `text` spells, exactly: as floats, large integers would merge."""
    with suppress(InvalidOperation):
        if _NUMERAL.fullmatch(text.strip()):
            return Decimal(text)
    return None


def _grouped(
    states: Collection[str], key_of: Callable[[str], Hashable]
) -> dict[Hashable, list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for index, state in enumerate(states):
        if (key := key_of(state)) is not None:
            groups.setdefault(key, []).append(index)
    return groups


# Keyed by identity, since hashing a tuple visits every state. An entry keeps its tuple alive, so
# no other can take its id.
_indices: dict[int, _StateIndex] = {}


def _index_of(states: Sequence[str]) -> _StateIndex:
    if not isinstance(states, tuple):
        return _StateIndex(states)
    if (index := _indices.get(id(states))) is None:
        if len(_indices) >= _MOST_INDICES:
            _indices.clear()
        index = _indices[id(states)] = _StateIndex(states)
    return index
