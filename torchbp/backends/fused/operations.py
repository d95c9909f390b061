"""The instructions that bring values into a block's workspace, and take marginals out."""

from typing import Any

import numpy as np

from torchbp.backends.fused.encoding import EXPONENT, FLOOR, HIGH, LOW, PEAK, Instruction
from torchbp.backends.fused.floats import (
    LN2,
    exp,
    exponent_of,
    less_log_of_power,
    log,
    nearest_whole,
    normal_exponent,
    power_of_two,
    tiny,
)
from torchbp.backends.fused.semiring import (
    add,
    divide,
    is_scaled,
    is_wide,
    lowest_nonzero,
    to_logs,
    to_weights,
    zero,
)
from torchbp.backends.fused.simd import magnitude, maximum, minimum, same_bits, spread, where
from torchbp.jit import inlined


@inlined
def decoded(steps: Any, index: int) -> Instruction:
    """A copy in registers. The record itself would be read again after every store."""
    s = steps[np.uint64(index)]
    return Instruction(s.op, s.result, s.left, s.right, s.count, s.places, s.pattern)


@inlined
def write_header(work: Any, step: Any, exponent: Any) -> None:
    """In scaled arithmetic, for a result whose entries are in place."""
    if is_scaled(work):
        result, high, low = work + step.result, spread(work[0], 0), spread(work[0], np.inf)
        for entry in range(step.count):
            size = magnitude(result[entry])
            high, low = maximum(high, size), lowest_nonzero(low, size)
        result[EXPONENT], result[HIGH], result[LOW] = exponent, high, low
        work[PEAK] = maximum(high, work[PEAK])


@inlined
def is_exact(work: Any) -> Any:
    """The lanes in which nothing has underflowed or overflowed so far, outside plain arithmetic."""
    if is_wide(work):
        return spread(work[0], 1) > 0
    return (work[FLOOR] > tiny(work[0])) & (work[PEAK] < np.inf)


@inlined
def admit(table: Any, count: int, logs: bool, top: int) -> Any:
    """Turn weights, or their logs, into an operand whose largest entry is about `2 ** top`.

    Returns a power of two that no weight exceeds, as its exponent.
    """
    if is_wide(table):
        for entry in range(0 if logs else count):
            table[entry] = log(table[entry])
        return spread(table[0], 0)

    nothing = spread(table[0], -np.inf if logs else 0.0)
    high = nothing
    for entry in range(count):
        high = maximum(high, table[entry])
    high = where(high == nothing, 1, high)
    if logs:
        ceiling = nearest_whole(high * (1 / LN2) + 0.5)
        # The bounds bite only where the log is too large for its last digits to mean anything.
        rest = minimum(maximum(less_log_of_power(high, ceiling), -1), 0)
        shift = top - ceiling
    else:
        ceiling = exponent_of(same_bits(same_bits(high) - 1)) + 1
        rest = nothing
        shift = normal_exponent(top - ceiling)

    low = spread(high, np.inf)
    for entry in range(count):
        given = table[entry]
        table[entry] = exp(given - high + rest, top) if logs else given * power_of_two(shift)
        low = where(given > nothing, minimum(table[entry], low), low)
    table[EXPONENT], table[HIGH] = 0 - shift, power_of_two(spread(high, top))
    table[LOW] = where(low < tiny(low), 0, low)
    return top - shift


@inlined
def indicate(work: Any, observed: Any, step: Any, code: Any) -> None:
    result = work + step.result
    unobserved = observed == -1
    for entry in range(step.count):
        allowed = unobserved | (observed == code[step.places + entry])
        result[entry] = where(allowed, 0 if is_wide(work) else 1, zero(work))
    if is_scaled(work):
        result[EXPONENT], result[HIGH], result[LOW] = 0, 1, 1


@inlined
def emit(work: Any, step: Any, code: Any, logs: bool) -> None:
    columns, source = work + step.result, work + step.left
    total = zero(work)
    for column in range(step.count):
        entry = code[step.places + column]
        columns[column] = source[entry] if entry >= 0 else zero(work)
        total = add(work, total, columns[column])
    if logs and is_scaled(work):
        work[FLOOR] = minimum(source[LOW] / total, work[FLOOR])
    for column in range(step.count):
        share = divide(work, columns[column], total)
        columns[column] = to_logs(work, share) if logs else to_weights(work, share)
