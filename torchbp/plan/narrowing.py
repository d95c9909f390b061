"""The states that each case's evidence leaves possible, by arc consistency on structural zeros.

A state stays possible while every table on its variable has a nonzero entry that joins it to
possible states of the others. Cases are the bits of words, so 64 of them are narrowed at once.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from torchbp.graphs.ragged import Ragged
from torchbp.plan.query import Table

# Stopping early only leaves some states that could have been ruled out.
_MOST_ROUNDS = 8


class Constraints:
    """The nonzero entries of some tables. States are numbered through all the variables."""

    def __init__(self, sizes: Sequence[int], tables: Sequence[Table]) -> None:
        self.states = Ragged(np.arange(sum(sizes)), np.array(sizes))
        by_rank: dict[int, list[np.ndarray]] = {}
        places_by_rank: dict[int, list[np.ndarray]] = {}
        for number, (variables, *_, nonzero) in enumerate(tables):
            if nonzero is not None and variables:
                entries = (np.argwhere(nonzero) + self.states.starts[list(variables)]).T
                by_rank.setdefault(len(variables), []).append(entries)
                places_by_rank.setdefault(len(variables), []).append(entries * len(tables) + number)
        # For the tables of each rank, `[rank, entries]`: the states of each nonzero entry.
        self._entries = [np.concatenate(group, 1) for group in by_rank.values()]

        # A link is a state and one of its tables. Each has a run of the entries that support it.
        links, supporters, done = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], 0
        for group in places_by_rank.values():
            rank, count = (places := np.concatenate(group, 1)).shape
            links.append(places.ravel())
            supporters.append(np.tile(np.arange(done, done := done + count), rank))
        order = np.argsort(all_links := np.concatenate(links), kind="stable")
        self._supporters = np.concatenate(supporters)[order]
        distinct, self._link_starts = np.unique(all_links[order], return_index=True)
        self._linked, self._state_starts = np.unique(
            distinct // max(len(tables), 1), return_index=True
        )

    def narrow(self, possible: np.ndarray) -> None:
        """Clear bits in `possible`, which has a word for each state."""
        for _ in range(_MOST_ROUNDS if self._entries else 0):
            live = [np.bitwise_and.reduce(possible.take(states)) for states in self._entries]
            support = np.concatenate(live).take(self._supporters)
            links = np.bitwise_or.reduceat(support, self._link_starts)
            before = possible[self._linked]
            after = before & np.bitwise_and.reduceat(links, self._state_starts)
            if np.array_equal(before, after):
                return
            possible[self._linked] = after


class PossibleStates:
    """Of a batch. `indices` is `[cases, columns]`, and `observed` each column's variable or -1."""

    def __init__(
        self, constraints: Constraints, indices: np.ndarray, observed: Sequence[int]
    ) -> None:
        self._constraints, self._indices = constraints, indices
        self._observed = np.array(observed, np.int64)
        self.cases = len(indices)
        self.always = frozenset(self._observed[indices.min(0, initial=0) >= 0].tolist())
        """The variables that every case observes."""

    def counts(self, variables: Sequence[int], cases: np.ndarray) -> np.ndarray:
        """`[cases, variables]`. With none it is 1: one try shows the case impossible."""
        return self._of(variables, cases)[1]

    def settings(self, variables: Sequence[int], cases: np.ndarray) -> "Settings":
        return Settings(*self._of(variables, cases))

    def _of(
        self, variables: Sequence[int], cases: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        numbers = np.array(variables, np.int64)
        states = self._constraints.states.take(numbers)
        firsts = states.starts[:-1]
        bits = np.unpackbits(self._words[states.values].view(np.uint8), 1, self.cases)
        possible = np.ascontiguousarray(bits[:, cases].T)
        counts = np.add.reduceat(possible, firsts, 1, np.int64)
        # The one try keeps to the evidence, since another state could make the case possible.
        rows, columns = np.nonzero(counts == 0)
        possible[rows, firsts[columns] + self._seen[numbers[columns], cases[rows]].clip(0)] = 1
        return possible, counts.clip(1), firsts

    @cached_property
    def _seen(self) -> np.ndarray:
        """`[variables + 1, cases in whole words]`: the observed states, or -1."""
        # Spare bits repeat the last case. The last row takes the columns that have no variable.
        seen = np.full((len(self._constraints.states) + 1, -(-self.cases // 64) * 64), -1, np.int32)
        seen[self._observed, : self.cases] = self._indices.T
        seen[:, self.cases :] = seen[:, self.cases - 1, None]
        return seen

    @cached_property
    def _words(self) -> np.ndarray:
        """`[states, cases / 64]`"""
        states = self._constraints.states
        seen, own = self._seen[states.owners], states.values - states.starts[states.owners]
        words = np.packbits((seen < 0) | (seen == own[:, None]), 1).view(np.uint64)
        for word in words.T:
            self._constraints.narrow(word)
        return words


class Settings:
    """Each case's possible settings of some variables, numbered through all the cases."""

    def __init__(self, possible: np.ndarray, counts: np.ndarray, firsts: np.ndarray) -> None:
        self._counts, self._firsts = counts, firsts
        self._states = possible.nonzero()[1]
        self._lists = (counts.cumsum() - counts.ravel()).reshape(counts.shape)
        self._strides = counts.cumprod(1) // counts
        self._starts = np.concatenate([[0], counts.prod(1).cumsum()])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def between(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The case of each of these settings, and its states, `[settings, variables]`."""
        numbers = np.arange(start, min(stop, len(self)))
        cases = self._starts.searchsorted(numbers, "right") - 1
        within = (numbers - self._starts[cases])[:, None]
        choices = within // self._strides[cases] % self._counts[cases]
        return cases, self._states[self._lists[cases] + choices] - self._firsts
