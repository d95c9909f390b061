"""The index lists of a contraction, tiled for the cache and bundled for the registers."""

from collections.abc import Sequence

import numpy as np

from torchbp.backends.fused.encoding import BUNDLE, REPEAT, RUN, Bundle
from torchbp.backends.storage import Terms
from torchbp.graphs.ragged import count_within
from torchbp.plan.steps import Axis, Support

# Dense axes are taken out of a pattern, to repeat it, until the entries that it touches fit in
# cache, or until it would be too short to repay the start of its loops.
_MOST_ENTRIES = 4096
_FEWEST_TERMS = 32
_FEWEST_BUNDLED_TERMS = 128
# Longer sums are made in parts, which bounds their rounding error.
_LONGEST_ROW = 512
# Rows are sorted by length, so that the processor predicts the loops, but only this many at a
# time, so that memory is still walked in order.
_WINDOW = 512


class Pattern(Terms):
    """A contraction's index lists. Their sizes are known before they are built."""

    def __init__(
        self, axes: Sequence[Axis], supports: Sequence[Support | None], may_bundle: bool
    ) -> None:
        super().__init__(axes, supports)
        dense, self.result_size = self.dense, self.footprint(1)

        # Along an axis that only the result and one operand have, the other's entries are shared.
        self._lefts: list[int] = []
        self._rights: list[int] = []
        if may_bundle and self.multiply_adds >= _FEWEST_BUNDLED_TERMS:
            self._lefts = self._for_bundles([index for index in dense if not axes[index][3]])
            self._rights = self._for_bundles([index for index in dense if not axes[index][2]])
        self.members = self.length(self._lefts + self._rights)
        dense = [index for index in dense if index not in self._lefts + self._rights]

        self._repeated: list[int] = []
        while dense and sum(map(self.footprint, (1, 2, 3))) > _MOST_ENTRIES:
            index = max(dense, key=self._relief)
            runs = self.members * self.length([*self._repeated, index])
            if self.multiply_adds < _FEWEST_TERMS * runs:
                break
            dense.remove(index)
            self._repeated.append(index)
            self.shape[index] = 1
        for index in self._lefts + self._rights:
            self.shape[index] = 1
        self.repeats = self.length(self._repeated) if self._repeated or self.members > 1 else 0
        self.runs_start = self.repeats and REPEAT * self.repeats + BUNDLE * self.members

    @property
    def most_code(self) -> int:
        """About how many numbers `code` has."""
        return self.runs_start + 3 * self.multiply_adds // max(self.repeats * self.members, 1) + RUN

    def _for_bundles(self, candidates: list[int]) -> list[int]:
        """The innermost few axes whose entries nearly all fall into fours."""
        chosen: list[int] = []
        for index in reversed(candidates):
            length = self.length(chosen)
            if length >= 4 and (length % 4 <= length // 8 or length * self.axes[index][0] > 64):
                break
            chosen.insert(0, index)
        return chosen if self.length(chosen) >= 4 else []

    def _relief(self, index: int) -> int:
        """How much the operands that have an axis weigh in one repeat."""
        return sum(self.footprint(role) for role in (1, 2, 3) if self.axes[index][role])

    def code(self) -> np.ndarray:
        """As `torchbp.backends.fused.encoding` describes it."""
        runs = _encode_rows(*self.rows())
        if not self.repeats:
            return runs
        return np.concatenate([self.offsets(self._repeated), self._bundles(), runs], None)

    def _bundles(self) -> np.ndarray:
        members = self.offsets(self._rights)[:, None] + self.offsets(self._lefts)
        rights, lefts = [length // 4 * 4 for length in members.shape[:2]]
        squares = members[:rights, :lefts].reshape(rights // 4, 4, lefts // 4, 4, BUNDLE)
        by_kind = {
            Bundle.SQUARE: squares.swapaxes(1, 2),
            Bundle.LEFTS: members[rights:, :lefts],
            Bundle.RIGHTS: members[:rights, lefts:].swapaxes(0, 1),
            Bundle.SINGLE: members[rights:, lefts:],
        }
        parts = [np.add(part, (0, 0, 0, kind)) for kind, part in by_kind.items()]
        return np.concatenate(parts, None)


def _encode_rows(
    results: np.ndarray, lengths: np.ndarray, lefts: np.ndarray, rights: np.ndarray
) -> np.ndarray:
    """Encode rows, of which `lefts` and `rights` list the terms one row after another."""
    parts = np.maximum(-(-lengths // _LONGEST_ROW), 1)
    row = np.repeat(np.arange(len(lengths)), parts)
    done = count_within(parts) * _LONGEST_ROW
    lengths, adds = np.minimum(lengths[row] - done, _LONGEST_ROW), done > 0

    keys = (row // _WINDOW * 2 + adds) * (_LONGEST_ROW + 1) + lengths
    order = np.argsort(keys, kind="stable")
    opens_run = np.diff(keys[order], prepend=-1) != 0
    ends = np.empty_like(order)
    ends[order] = np.cumsum(1 + 2 * lengths[order] + RUN * opens_run)
    starts = ends - 1 - 2 * lengths

    code = np.zeros(ends.max(initial=0) + 1, np.int64)
    firsts = order[opens_run]
    counts = np.diff(np.flatnonzero(opens_run), append=len(order))
    for field, values in enumerate((counts, lengths[firsts], adds[firsts])):
        code[starts[firsts] - RUN + field] = values
    code[starts] = results[row]
    places = np.repeat(starts + 1, lengths) + 2 * count_within(lengths)
    code[places], code[places + 1] = lefts, rights
    return code
