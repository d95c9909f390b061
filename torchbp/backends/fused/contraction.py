"""The contraction instruction: loops over repeats, bundles, runs, rows and terms.

`scaling` is threaded through them: the result's scale, and its highest and lowest entry so far.
A `run` is where its rows start and stop in `code`, their length, and whether they add.
"""

from typing import Any

import numpy as np

from torchbp.backends.fused.encoding import (
    BUNDLE,
    EXPONENT,
    FLOOR,
    HIGH,
    LOW,
    PEAK,
    REPEAT,
    RUN,
    Bundle,
)
from torchbp.backends.fused.floats import exponent_of, normal_exponent, power_of_two
from torchbp.backends.fused.semiring import (
    add,
    headroom,
    is_scaled,
    is_wide,
    lowest_nonzero,
    multiply,
    zero,
)
from torchbp.backends.fused.simd import magnitude, maximum, minimum, spread
from torchbp.jit import inlined


@inlined
def contract(work: Any, right: Any, step: Any, code: Any) -> None:
    result, left = work + step.result, work + step.left
    scale = spread(work[0], 1)
    if is_scaled(work):
        shift = normal_exponent(headroom(work) - exponent_of(left[HIGH]) - exponent_of(right[HIGH]))
        scale = power_of_two(shift)
        result[EXPONENT] = left[EXPONENT] + right[EXPONENT] - shift
        work[FLOOR] = minimum(left[LOW] * right[LOW] * minimum(scale, 1), work[FLOOR])
    scaling = scale, spread(scale, 0), spread(scale, np.inf)

    if step.count == 0:
        scaling = _pattern((result, left, right), code, step.places, False, scaling)
    bundles = step.places + REPEAT * step.count
    for repeat in range(step.places, bundles, REPEAT):
        operands, adds = _moved((result, left, right), code, repeat), code[repeat + 3] != 0
        bundle = bundles
        while bundle < step.pattern:
            # Logs gain nothing from sharing loads, so they take a bundle's members one by one.
            kind = Bundle.SINGLE.value if is_wide(work) else code[bundle + 3]
            if kind == Bundle.SINGLE.value:
                single = _moved(operands, code, bundle)
                scaling = _pattern(single, code, step.pattern, adds, scaling)
                bundle += BUNDLE
            else:
                scaling = _bundled(operands, code, bundle, step.pattern, adds, scaling)
                bundle += BUNDLE * (16 if kind == Bundle.SQUARE.value else 4)

    if is_scaled(work):
        _, result[HIGH], result[LOW] = scaling
        work[PEAK] = maximum(result[HIGH], work[PEAK])


@inlined
def _moved(operands: Any, code: Any, offsets: int) -> Any:
    result, left, right = operands
    return result + code[offsets], left + code[offsets + 1], right + code[offsets + 2]


@inlined
def _run_at(code: Any, header: int, adds: bool) -> Any:
    length = code[header + 1]
    stop = header + RUN + code[header] * (1 + 2 * length)
    return header + RUN, stop, length, adds | (code[header + 2] != 0)


@inlined
def _store(entry: Any, total: Any, adds: bool, scaling: Any) -> Any:
    scale, high, low = scaling
    if is_scaled(entry):
        total = total * scale
    if adds:
        total = add(entry, entry[0], total)
    entry[0] = total
    size = magnitude(total)
    return scale, maximum(high, size), lowest_nonzero(low, size)


@inlined
def _pattern(operands: Any, code: Any, header: int, adds: bool, scaling: Any) -> Any:
    while code[header]:
        start, header, length, adding = _run_at(code, header, adds)
        # A constant length unrolls the inner loop, and most rows are this short.
        if adding or length > 4 or length == 0 or is_wide(operands[0]):
            scaling = _rows(operands, code, (start, header, length, adding), scaling)
        elif length == 1:
            scaling = _rows(operands, code, (start, header, 1, False), scaling)
        elif length == 2:
            scaling = _rows(operands, code, (start, header, 2, False), scaling)
        elif length == 3:
            scaling = _rows(operands, code, (start, header, 3, False), scaling)
        else:
            scaling = _rows(operands, code, (start, header, 4, False), scaling)
    return scaling


@inlined
def _rows(operands: Any, code: Any, run: Any, scaling: Any) -> Any:
    (result, left, right), (row, stop, length, adds) = operands, run
    while row < stop:
        total = zero(result)
        if length:
            total = multiply(result, left[code[row + 1]], right[code[row + 2]])
        for term in range(1, length):
            entries = left[code[row + 1 + 2 * term]], right[code[row + 2 + 2 * term]]
            total = add(result, total, multiply(result, *entries))
        scaling = _store(result + code[row], total, adds, scaling)
        row += 1 + 2 * length
    return scaling


@inlined
def _bundled(operands: Any, code: Any, bundle: int, header: int, adds: bool, scaling: Any) -> Any:
    """A pattern for all the members of a bundle at once, so that each load serves four terms."""
    result, left, right = operands
    kind = code[bundle + 3]
    results, lefts = _four(result, code, bundle, BUNDLE), _four(left, code, bundle + 1, BUNDLE)
    rights = _four(right, code, bundle + 2, BUNDLE * (4 if kind == Bundle.SQUARE.value else 1))
    while code[header]:
        run = _run_at(code, header, adds)
        header = run[1]
        if kind == Bundle.LEFTS.value:
            scaling = _strips(results, lefts, rights[0], 0, code, run, scaling)
        elif kind == Bundle.RIGHTS.value:
            scaling = _strips(results, rights, lefts[0], 1, code, run, scaling)
        else:
            scaling = _squares(result, lefts, rights, bundle, code, run, scaling)
    return scaling


@inlined
def _strips(results: Any, many: Any, one: Any, side: int, code: Any, run: Any, scaling: Any) -> Any:
    """Four of the operand whose entry comes at `side` in each term, times one of the other."""
    row, stop, length, adds = run
    while row < stop:
        totals = _four_zeros(results[0])
        for term in range(length):
            values = _load_four(many, code[row + 1 + 2 * term + side])
            totals = _add_products(results[0], totals, values, one[code[row + 2 + 2 * term - side]])
        scaling = _store_four(results, code[row], totals, adds, scaling)
        row += 1 + 2 * length
    return scaling


@inlined
def _squares(
    result: Any, lefts: Any, rights: Any, bundle: int, code: Any, run: Any, scaling: Any
) -> Any:
    row, stop, length, adds = run
    while row < stop:
        first = second = third = fourth = _four_zeros(result)
        for term in range(length):
            values = _load_four(lefts, code[row + 1 + 2 * term])
            factors = _load_four(rights, code[row + 2 + 2 * term])
            first = _add_products(result, first, values, factors[0])
            second = _add_products(result, second, values, factors[1])
            third = _add_products(result, third, values, factors[2])
            fourth = _add_products(result, fourth, values, factors[3])
        line, entry = 4 * BUNDLE, code[row]
        scaling = _store_four(_four(result, code, bundle, BUNDLE), entry, first, adds, scaling)
        results = _four(result, code, bundle + line, BUNDLE)
        scaling = _store_four(results, entry, second, adds, scaling)
        results = _four(result, code, bundle + 2 * line, BUNDLE)
        scaling = _store_four(results, entry, third, adds, scaling)
        results = _four(result, code, bundle + 3 * line, BUNDLE)
        scaling = _store_four(results, entry, fourth, adds, scaling)
        row += 1 + 2 * length
    return scaling


# Tuples of four, written out so that they stay in registers.


@inlined
def _four(base: Any, code: Any, at: int, step: int) -> Any:
    return (
        base + code[at],
        base + code[at + step],
        base + code[at + 2 * step],
        base + code[at + 3 * step],
    )


@inlined
def _four_zeros(slots: Any) -> Any:
    return zero(slots), zero(slots), zero(slots), zero(slots)


@inlined
def _load_four(pointers: Any, entry: int) -> Any:
    return pointers[0][entry], pointers[1][entry], pointers[2][entry], pointers[3][entry]


@inlined
def _add_products(slots: Any, totals: Any, values: Any, factor: Any) -> Any:
    return (
        add(slots, totals[0], multiply(slots, values[0], factor)),
        add(slots, totals[1], multiply(slots, values[1], factor)),
        add(slots, totals[2], multiply(slots, values[2], factor)),
        add(slots, totals[3], multiply(slots, values[3], factor)),
    )


@inlined
def _store_four(pointers: Any, entry: int, totals: Any, adds: bool, scaling: Any) -> Any:
    scaling = _store(pointers[0] + entry, totals[0], adds, scaling)
    scaling = _store(pointers[1] + entry, totals[1], adds, scaling)
    scaling = _store(pointers[2] + entry, totals[2], adds, scaling)
    return _store(pointers[3] + entry, totals[3], adds, scaling)
