"""Arithmetic inside kernels. A number is a pair: a value and an exponent.

Ordinarily the exponent is a dummy, and each operation that could leave the range of the value's
type says whether it did. In wide arithmetic the pair stands for `value * 2 ** exponent`, both in
float64; the value is about 1 in size, or else it is 0 and the exponent is -inf. Unlike a log,
such a number has a sign, so derivatives need no other treatment.
"""

import math

import triton
import triton.language as tl

INFINITY = tl.constexpr(math.inf)
_LN2 = tl.constexpr(math.log(2))
# The first part has so few bits that its product with any exponent is exact.
_LN2_HEAD = tl.constexpr(0.693359375)
_LN2_TAIL = tl.constexpr(-2.1219444005469058e-4)
_EXPONENT_BITS = tl.constexpr(0x7FF << 52)


@triton.jit
def is_lost(result: tl.tensor, nonzero: tl.tensor) -> tl.tensor:
    """Whether a result that should be `nonzero` has underflowed, or any has overflowed."""
    size = tl.abs(result)
    small = size < (2.0**-1022 if result.dtype == tl.float64 else 2.0**-126)
    return (small & nonzero) | ~(size < INFINITY)


@triton.jit
def safe_quotient(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """0 where `right` is."""
    quotient = left / right
    if quotient.dtype == tl.float32:
        # A card multiplies by a rough reciprocal, so a certainty could come out on either side of
        # 1. A step of Newton's method mends that, without the branches of `tl.div_rn`.
        quotient += tl.fma(-quotient, right, left) / right
    return tl.where(right == 0, 0, quotient)


@triton.jit
def exp_less(log: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """`exp(log - peak)`. A card's own float32 `exp` is only approximate."""
    weight = tl.exp(log.to(tl.float64) - peak.to(tl.float64)).to(log.dtype)
    return tl.where(log > -INFINITY, weight, 0)


@triton.jit
def _power(exponent: tl.tensor) -> tl.tensor:
    """Of two. It is 0 below the normal numbers, and for NaN."""
    bounded = tl.where(exponent > -1023, tl.minimum(exponent, 1023), -1023)
    return ((bounded.to(tl.int64) + 1023) << 52).to(tl.float64, bitcast=True)


@triton.jit
def tidied(number: tl.tuple, wide: tl.constexpr) -> tl.tuple:
    """In wide arithmetic, with all of the value's own power of two moved into the exponent."""
    value, exponent = number
    if wide:
        subnormal = tl.abs(value) < 2.0**-1022
        bits = tl.where(subnormal, value * 2.0**64, value).to(tl.int64, bitcast=True)
        field = bits & _EXPONENT_BITS
        fraction = (bits - field + (1023 << 52)).to(tl.float64, bitcast=True)
        shift = (field >> 52) - tl.where(subnormal, 1023 + 64, 1023)
        exponent = tl.where(value == 0, -INFINITY, exponent + shift.to(tl.float64))
        value = tl.where((value == 0) | (field == _EXPONENT_BITS), value, fraction)
    return value, exponent


@triton.jit
def number_of(value: tl.tensor, wide: tl.constexpr) -> tl.tuple:
    return tidied((value, tl.full(value.shape, 0, value.dtype)), wide)


@triton.jit
def value_of(number: tl.tuple, wide: tl.constexpr) -> tl.tensor:
    value, exponent = number
    if wide:
        # One power of two could be out of range where the result is not.
        half = tl.floor(exponent * 0.5)
        value = value * _power(half) * _power(exponent - half)
    return value


@triton.jit
def finite_value_of(number: tl.tuple, wide: tl.constexpr) -> tl.tensor:
    """A derivative past any range is as good as infinite, but can still be summed."""
    return value_of((number[0], tl.minimum(number[1], 980)), wide)


@triton.jit
def log_of(number: tl.tuple, wide: tl.constexpr) -> tl.tensor:
    log = tl.log(number[0])
    if wide:
        log += number[1] * _LN2
    return log


@triton.jit
def exponential(log: tl.tensor, peak: tl.tensor, wide: tl.constexpr) -> tl.tuple:
    """The number `exp(log - peak)`."""
    if wide:
        exponent = tl.floor((log - peak) / _LN2)
        rest = log - peak - exponent * _LN2_HEAD - exponent * _LN2_TAIL
        # The bounds bite only where the log is too large for its last digits to mean anything.
        value = tl.exp(tl.minimum(tl.maximum(rest, -1), 1))
        result = tl.where(exponent > -INFINITY, value, 0), exponent
    else:
        result = exp_less(log, peak), log
    return result


@triton.jit
def times(left: tl.tuple, right: tl.tuple, wide: tl.constexpr) -> tl.tuple:
    return left[0] * right[0], left[1] + right[1] if wide else left[1]


@triton.jit
def over(left: tl.tuple, right: tl.tuple, wide: tl.constexpr) -> tl.tuple:
    """0 where `right` is."""
    value, exponent = safe_quotient(left[0], right[0]), left[1]
    if wide:
        exponent = tl.where(value == 0, -INFINITY, exponent - right[1])
    return value, exponent


@triton.jit
def aligned(left: tl.tuple, right: tl.tuple, wide: tl.constexpr) -> tl.tuple:
    """The two values at a common exponent, and that exponent."""
    first, second, exponent = left[0], right[0], left[1]
    if wide:
        exponent = tl.maximum(left[1], right[1])
        first, second = first * _power(left[1] - exponent), second * _power(right[1] - exponent)
    return first, second, exponent


@triton.jit
def plus(left: tl.tuple, right: tl.tuple, wide: tl.constexpr) -> tl.tuple:
    first, second, exponent = aligned(left, right, wide)
    return first + second, exponent


@triton.jit
def minus(left: tl.tuple, right: tl.tuple, wide: tl.constexpr) -> tl.tuple:
    first, second, exponent = aligned(left, right, wide)
    return first - second, exponent


@triton.jit
def larger(left: tl.tuple, right: tl.tuple, wide: tl.constexpr) -> tl.tuple:
    first, second, exponent = aligned(left, right, wide)
    return tl.maximum(first, second), exponent


@triton.jit
def chosen(test: tl.tensor, first: tl.tuple, second: tl.tuple, wide: tl.constexpr) -> tl.tuple:
    exponent = tl.where(test, first[1], second[1]) if wide else first[1]
    return tl.where(test, first[0], second[0]), exponent
