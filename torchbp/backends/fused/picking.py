"""The instructions that read a different entry for each case: lookups and choices.

In `code`, a lookup has its picks, ended by -1: a staged column, its states and its stride. Then
come its entries. A choice has the staged column of its draw, or -1; its given variables, ended by
-1: a staged column, and a stride in the left and the right operand; its own variables from last to
first, ended by -1: a staged column and its states; and a left and a right offset for each option.
"""

from typing import Any

from torchbp.backends.fused.contraction import contract
from torchbp.backends.fused.encoding import EXPONENT, FLOOR, LOW, Op, Results
from torchbp.backends.fused.memory import maximising, picked
from torchbp.backends.fused.operations import write_header
from torchbp.backends.fused.semiring import divide, is_scaled, multiply, to_weights, zero
from torchbp.backends.fused.simd import maximum, minimum, same_value, spread, where
from torchbp.jit import inlined


@inlined
def look_up(work: Any, shared: Any, step: Any, code: Any) -> None:
    table, at, offset = shared + step.right, step.places, same_value(spread(work[0], 0))
    while code[at] >= 0:
        # The clamp keeps an index that is out of range, and will be refused, from reading astray.
        state = minimum(maximum(work[code[at]], 0), code[at + 1] - 1)
        offset, at = offset + same_value(state) * code[at + 2], at + 3
    for entry in range(step.count):
        work[step.result + entry] = picked(table + code[at + 1 + entry], offset)
    write_header(work, step, table[EXPONENT])
    if is_scaled(work):
        # A low of 0 says that some entry of the table underflowed, and now looks like a true zero.
        work[FLOOR] = minimum(table[LOW], work[FLOOR])


@inlined
def choose(work: Any, shared: Any, step: Any, code: Any, results: Results, block: Any) -> None:
    if step.op == Op.MAXIMISE.value:
        contract(maximising(work), work + step.right, step, code)
    elif step.op == Op.MAXIMISE_SHARED.value:
        contract(maximising(work), shared + step.right, step, code)
    elif step.op == Op.SELECT.value:
        _select(work, work + step.right, step, code)
    else:
        _select(work, shared + step.right, step, code)


@inlined
def _select(work: Any, right: Any, step: Any, code: Any) -> None:
    weights, left, at = work + step.result, work + step.left, step.places + 1
    left_offset = right_offset = same_value(spread(work[0], 0))
    while code[at] >= 0:
        state = same_value(work[code[at]])
        left_offset = left_offset + state * code[at + 1]
        right_offset = right_offset + state * code[at + 2]
        at += 3
    own = options = at + 1
    while code[options] >= 0:
        options += 2

    high, chosen = zero(work), spread(left_offset, 0)
    for option in range(step.count):
        first = picked(left + code[options + 1 + 2 * option], left_offset)
        weight = multiply(work, first, picked(right + code[options + 2 + 2 * option], right_offset))
        weights[option] = weight
        chosen, high = where(weight > high, option, chosen), maximum(weight, high)
    if code[step.places] >= 0:
        chosen = _drawn(weights, step.count, high, work[code[step.places]], chosen)

    while code[own + 2] >= 0:
        rest = chosen / code[own + 1]
        work[code[own]], chosen, own = same_value(chosen - rest * code[own + 1]), rest, own + 2
    work[code[own]] = same_value(chosen)


@inlined
def _drawn(weights: Any, count: int, high: Any, uniform: Any, chosen: Any) -> Any:
    """The last option with any weight that starts at or before `uniform` of the way along."""
    total = spread(high, 0)
    for option in range(count):
        weights[option] = to_weights(weights, divide(weights, weights[option], high))
        total = total + weights[option]
    remaining = total * uniform
    for option in range(count):
        reached = (weights[option] > 0) & ((remaining > 0) | (remaining == 0))
        chosen, remaining = where(reached, option, chosen), remaining - weights[option]
    return chosen
