"""Structural zeros: the states, and the entries of each operand, that can never matter."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from torchbp.plan.query import Table
from torchbp.plan.steps import Axis, Contract, Operand, Support, axes_of

# A contraction whose masks together span more entries than this is taken as dense.
_LARGEST_MASK = 2**26
# A mask stops depending on an axis when that revives no more than this share of entries. Dense axes
# cost the backends no index lists.
_SLACK = 1.15


def possible_states(tables: Sequence[Table]) -> dict[int, np.ndarray]:
    """For each variable of which zeros rule out some states, the indices of the others."""
    sparse = [table for table in tables if table.nonzero is not None]
    tables_of: dict[int, list[int]] = {}
    for index, table in enumerate(sparse):
        for variable in table.variables:
            tables_of.setdefault(variable, []).append(index)
    possible: dict[int, np.ndarray] = {}
    pending = dict.fromkeys(range(len(sparse)))
    while pending:
        table = sparse[pending.popitem()[0]]
        assert table.nonzero is not None
        nonzero = table.nonzero
        for axis, variable in enumerate(table.variables):
            if variable in possible:
                nonzero = nonzero.take(possible[variable], axis)
        for axis, variable in enumerate(table.variables):
            by_state = nonzero.swapaxes(0, axis).reshape(nonzero.shape[axis], -1)
            alive = np.flatnonzero(by_state.any(1))
            # With no state left the model is impossible, and its zeros stay in the plan to say so.
            if 0 < len(alive) < nonzero.shape[axis]:
                possible[variable] = possible[variable][alive] if variable in possible else alive
                pending.update(dict.fromkeys(tables_of[variable]))
    return possible


def mark_supports(
    leaves: dict[Operand, np.ndarray], products: Sequence[Contract], sizes: Sequence[int]
) -> None:
    """Set `support` throughout a tree of `products`, from the nonzero entries of some leaves.

    Going up finds the entries that can be nonzero, and coming down those of them that can reach
    the root. Any superset of these is as right, which allows the masks to be simplified.
    """
    if not leaves:
        return

    # Equal masks are one object, so that the repeated parts of a model are analysed once.
    @cache
    def interned(shape: tuple[int, ...], content: bytes) -> Support | None:
        mask = _simplified(np.frombuffer(content, bool).reshape(shape))
        return None if mask.all() else distinct(mask.shape, mask.tobytes())

    @cache
    def distinct(shape: tuple[int, ...], content: bytes) -> Support:
        mask = np.frombuffer(content, bool).reshape(shape)
        return Support(mask, int(np.count_nonzero(mask)))

    @cache
    def narrowed(
        axes: tuple[Axis, ...], result: Support | None, left: Support | None, right: Support | None
    ) -> Support | None:
        mask = _reachable(axes, result, left, right)
        return result if mask is None else interned(mask.shape, mask.tobytes())

    def narrow(step: Contract) -> None:
        if step.left.support or step.right.support:
            supports = [operand.support for operand in step]
            step.result.support = narrowed(axes_of(step, sizes), *supports)

    for leaf, nonzero in leaves.items():
        leaf.support = interned(nonzero.shape, nonzero.tobytes())
    for step in products:
        narrow(step)
    for result, left, right in reversed(products):
        narrow(Contract(left, result, right))
        narrow(Contract(right, result, left))
    # The total is stored even if it is certainly zero.
    products[-1].result.support = None
    # Backends hold a mask over each product's axes, in any of its three directions.
    for step in products:
        if any(operand.support for operand in step):
            masks = aligned_masks(axes_of(step, sizes), [operand.support for operand in step])
            while _span(masks) > _LARGEST_MASK:
                largest = max(range(3), key=lambda role: masks[role].size)
                step[largest].support, masks[largest] = None, np.ones([1] * masks[0].ndim, bool)


def live_work(step: Contract, sizes: Sequence[int]) -> float:
    """A product's share of a plan's time, from the terms and entries that the supports leave."""
    axes = axes_of(step, sizes)
    result, left, right = aligned_masks(axes, [operand.support for operand in step])
    live = result & left & right
    terms = math.prod([axis[0] for axis in axes]) * np.count_nonzero(live) / live.size
    size = math.prod([axis[0] for axis in axes if axis[1]])
    entries = size * np.count_nonzero(result) / result.size
    return float(terms + 2 * entries)


def aligned_masks(axes: Sequence[Axis], supports: Sequence[Support | None]) -> list[np.ndarray]:
    """The masks of a contraction's result, left and right, with an axis for each of `axes`."""
    masks = []
    for role, support in enumerate(supports, 1):
        if support is None:
            masks.append(np.ones([1] * len(axes), bool))
        else:
            lengths = iter(support.mask.shape)
            shape = [next(lengths) if axis[role] else 1 for axis in axes]
            masks.append(support.mask.reshape(shape))
    return masks


def _span(masks: Sequence[np.ndarray]) -> int:
    return math.prod(map(max, zip(*[mask.shape for mask in masks], strict=True)))


def _reachable(
    axes: Sequence[Axis], result: Support | None, left: Support | None, right: Support | None
) -> np.ndarray | None:
    """The entries of `result` that some product of supported entries reaches, if affordable."""
    result_mask, left_mask, right_mask = masks = aligned_masks(axes, (result, left, right))
    if _span(masks) > _LARGEST_MASK:
        return None
    mask = left_mask & right_mask
    summed = tuple([index for index, axis in enumerate(axes) if not axis[1]])
    for index in summed:
        mask = _any(mask, index)
    return (mask & result_mask).squeeze(summed)


def _simplified(mask: np.ndarray) -> np.ndarray:
    allowed = _SLACK * np.count_nonzero(mask) / mask.size
    for axis in range(mask.ndim):
        coarser = _any(mask, axis)
        if np.count_nonzero(coarser) / coarser.size <= allowed:
            mask = coarser
    return mask


def _any(mask: np.ndarray, axis: int) -> np.ndarray:
    """`mask.any(axis, keepdims=True)`, which NumPy does slowly over many short axes."""
    shape = mask.shape
    folded = mask.reshape(math.prod(shape[:axis]), shape[axis], -1)
    merged = folded[:, 0].copy()
    for state in range(1, shape[axis]):
        merged |= folded[:, state]
    return merged.reshape(*shape[:axis], 1, *shape[axis + 1 :])
