"""Where an operand's entries are stored, and which of them a contraction multiplies.

Only supported entries are stored. The axes on which the support does not depend come first, in
row-major order, and within each of their settings come the supported entries.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from torchbp.plan.steps import Axis, Support
from torchbp.plan.zeros import aligned_masks


def stored_size(size: int, support: Support | None) -> int:
    return size if support is None else size // support.mask.size * support.count


def stored_order(shape: Sequence[int], support: Support | None) -> np.ndarray:
    """The row-major place of each stored entry of an operand."""
    places = np.arange(math.prod(shape)).reshape(shape)
    if support is None:
        return places.ravel()
    dense_first = np.argsort([length > 1 for length in support.mask.shape], kind="stable")
    mask = np.broadcast_to(support.mask, shape)
    return places.transpose(dense_first)[mask.transpose(dense_first)]


class Rows(NamedTuple):
    """A row is one entry of the result. The terms follow one another, row by row."""

    results: np.ndarray
    lengths: np.ndarray
    lefts: np.ndarray
    rights: np.ndarray


class Terms:
    """A contraction as a pattern of rows, repeated at offsets along some of its `dense` axes."""

    def __init__(self, axes: Sequence[Axis], supports: Sequence[Support | None]) -> None:
        self.axes = axes
        self._masks = aligned_masks(axes, supports)
        self._counts = [support.count if support else 1 for support in supports]
        result, left, right = self._masks
        live = result & left & right
        self.shape = [axis[0] for axis in axes]
        """Of the pattern. The caller sets the length of each axis that it repeats to 1."""
        self.multiply_adds = math.prod(self.shape) // live.size * int(np.count_nonzero(live))
        self.dense = [index for index, length in enumerate(live.shape) if length == 1]

    def length(self, indices: Sequence[int]) -> int:
        return math.prod([self.axes[index][0] for index in indices])

    def footprint(self, role: int) -> int:
        """How many entries of the result (1), left (2) or right (3) the pattern touches."""
        span = math.prod([n for n, axis in zip(self.shape, self.axes, strict=True) if axis[role]])
        return span // self._masks[role - 1].size * self._counts[role - 1]

    def offsets(self, indices: Sequence[int]) -> np.ndarray:
        """For each setting of some axes: three offsets, and nonzero unless it starts a sum."""
        steps = np.zeros((1, 4), np.int64)
        for index in indices:
            length, in_result, _, _ = self.axes[index]
            step = np.array([*self._strides[:, index], not in_result])
            steps = (steps[:, None] + np.arange(length)[:, None] * step).reshape(-1, 4)
        return steps

    def rows(self) -> Rows:
        kept = [index for index, axis in enumerate(self.axes) if axis[1]]
        summed = [index for index, axis in enumerate(self.axes) if not axis[1]]
        row_shape = [1 if index in summed else n for index, n in enumerate(self.shape)]

        def by_rows(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
            return np.broadcast_to(array, shape).transpose(kept + summed).reshape(-1)

        result, left, right = self._masks
        rows = by_rows(result, row_shape)
        terms = by_rows(result & left & right, self.shape)
        lengths = np.count_nonzero(terms.reshape(len(rows), -1), axis=1)[rows]
        results = by_rows(self._places(0), row_shape)[rows]
        lefts, rights = [by_rows(self._places(role), self.shape)[terms] for role in (1, 2)]
        return Rows(results, lengths, lefts, rights)

    @cached_property
    def _strides(self) -> np.ndarray:
        """`[3, axes]`, for the result, left and right; 0 along axes that a mask depends on."""
        strides = np.zeros((3, len(self.axes)), np.int64)
        for role, mask in enumerate(self._masks):
            stride = self._counts[role]
            for index in reversed(range(len(self.axes))):
                if self.axes[index][role + 1] and mask.shape[index] == 1:
                    strides[role, index] = stride
                    stride *= self.axes[index][0]
        return strides

    def _places(self, role: int) -> np.ndarray:
        """Where each entry of an operand that the pattern touches is stored."""
        mask = self._masks[role]
        places = mask.cumsum().reshape(mask.shape) - 1
        for index, length in enumerate(self.shape):
            if length > 1 and self._strides[role, index]:
                steps = np.arange(length) * self._strides[role, index]
                places = places + steps.reshape([-1] + [1] * (mask.ndim - index - 1))
        return places.astype(np.int32) if places.max() < 2**31 else places
