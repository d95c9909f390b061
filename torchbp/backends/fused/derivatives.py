"""The instructions of gradient plans.

Derivatives have signs, and logs cannot. So in wide arithmetic a run carries only the part of each
seed that has the sign asked for, and a gradient is the difference of two runs.
"""

from typing import Any

import numpy as np

from torchbp.backends.fused.encoding import (
    COLLECTED,
    EXPONENT,
    FLOOR,
    HIGH,
    LIVE,
    LOW,
    PEAK,
    Block,
    Op,
    Results,
)
from torchbp.backends.fused.floats import (
    exp,
    exponent_of,
    log,
    nearest_whole,
    normal_exponent,
    power_of_two,
)
from torchbp.backends.fused.memory import lanes_of
from torchbp.backends.fused.operations import is_exact, write_header
from torchbp.backends.fused.semiring import (
    add,
    divide,
    headroom,
    is_scaled,
    is_wide,
    to_weights,
    zero,
)
from torchbp.backends.fused.simd import magnitude, maximum, minimum, spread, sum_first, where
from torchbp.jit import inlined

# The log of a number so large that a gradient is as good as infinite, but that can still be summed.
_LARGEST_LOG = 680.0


@inlined
def differentiate(
    work: Any, shared: Any, step: Any, code: Any, results: Results, block: Block
) -> None:
    if step.op == Op.ADD.value:
        add_operands(work, step)
    elif step.op == Op.DELIVER.value:
        _deliver(work, step, code)
    elif step.op == Op.COLLECT.value:
        _collect(work, step, code, block)
    elif step.op == Op.SEED.value:
        _seed(work, step, code, results)
    else:
        given = work[step.left]
        work[step.result] = log(maximum(given * results.sign, 0)) if is_wide(work) else given
        write_header(work, step, 0)


@inlined
def _seed(work: Any, step: Any, code: Any, results: Results) -> None:
    """With marginals p and derivatives g, this is g - sum(g p); for their logs, g / p - sum(g)."""
    source, given, nothing = work + step.right, work + step.left, zero(work)
    total, mean = nothing, spread(nothing, 0)
    for entry in range(step.count):
        total = add(work, total, source[entry])
    for entry in range(step.count):
        derivative, share = given[code[step.places + entry]], divide(work, source[entry], total)
        weight = where(source[entry] > nothing, spread(mean, 1), 0)
        mean = mean + derivative * (weight if results.log else to_weights(work, share))

    for entry in range(step.count):
        derivative, share = given[code[step.places + entry]], divide(work, source[entry], total)
        seed, direct = derivative - mean, (source[entry] > nothing) & (magnitude(derivative) > 0)
        if results.log:
            if is_wide(work):
                own = derivative - to_weights(work, share) * mean
            else:
                own = derivative / share - mean
            seed = where(direct, own, 0 - mean)
        if is_wide(work):
            seed = log(maximum(seed * results.sign, 0))
            seed = where(direct, seed - share, seed) if results.log else seed
        work[step.result + entry] = where(total > nothing, seed, nothing)
    write_header(work, step, 0)


@inlined
def add_operands(work: Any, step: Any) -> None:
    result, left, right = work + step.result, work + step.left, work + step.right
    if not is_scaled(work):
        for entry in range(step.count):
            result[entry] = add(work, left[entry], right[entry])
        return
    top = maximum(_top_exponent(left), _top_exponent(right))
    exponent = where(top > -np.inf, top - headroom(work), 0)
    left_scale, right_scale = _scale_to(work, left, exponent), _scale_to(work, right, exponent)
    for entry in range(step.count):
        result[entry] = left[entry] * left_scale + right[entry] * right_scale
    write_header(work, step, exponent)


@inlined
def _top_exponent(operand: Any) -> Any:
    return where(operand[HIGH] > 0, operand[EXPONENT] + exponent_of(operand[HIGH]), -np.inf)


@inlined
def _scale_to(work: Any, operand: Any, exponent: Any) -> Any:
    shift = operand[EXPONENT] - exponent
    scale = power_of_two(normal_exponent(shift))
    floor = where(normal_exponent(shift) == shift, operand[LOW] * scale, 0)
    work[FLOOR] = where(operand[HIGH] > 0, minimum(floor, work[FLOOR]), work[FLOOR])
    return scale


@inlined
def _deliver(work: Any, step: Any, code: Any) -> None:
    """An impossible case delivers zeros."""
    columns, source, total = work + step.result, work + step.left, work + step.right
    factors, possible, peak = _over_total(source, total), total[0] > zero(work), work[PEAK]
    for entry in range(step.count):
        column = code[step.places + entry]
        columns[column] = columns[column] + where(possible, _share(source, entry, factors), 0)
        peak = maximum(magnitude(columns[column]), peak)
    work[PEAK] = peak


@inlined
def _collect(work: Any, step: Any, code: Any, block: Block) -> None:
    """Only from cases that are sure so far. If one is not by the end, the block is run again."""
    source, total = work + step.left, work + step.right
    factors, possible = _over_total(source, total), total[0] > zero(work)
    counts, peak = possible & is_exact(work) & (work[LIVE] > 0), spread(total[0], 0)
    work[COLLECTED] = where(counts, 1, work[COLLECTED])
    for entry in range(step.count):
        value = _share(source, entry, factors)
        column = np.uint64(step.result + code[step.places + entry])
        block.sums[column] += sum_first(where(counts, value, 0), block.cases)
        peak = maximum(magnitude(value), peak)
    work[PEAK] = maximum(where(possible, peak * lanes_of(work), 0), work[PEAK])


@inlined
def _over_total(source: Any, total: Any) -> Any:
    """Two factors for `_share`. One power of two could be out of range where a result is not."""
    if is_wide(source):
        return total[0], total[0]
    shift = normal_exponent(0 - exponent_of(total[0]))
    exponent = source[EXPONENT] - total[EXPONENT] + shift
    half = normal_exponent(nearest_whole(exponent * 0.5))
    first = power_of_two(half) / (total[0] * power_of_two(shift))
    return first, power_of_two(normal_exponent(exponent - half))


@inlined
def _share(source: Any, entry: int, factors: Any) -> Any:
    """An entry over the total, as a plain number."""
    if is_wide(source):
        return exp(minimum(source[entry] - factors[0], _LARGEST_LOG), 0)
    return source[entry] * factors[0] * factors[1]
