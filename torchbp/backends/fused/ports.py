"""The instructions that move values between a stencil's workspace and a block's store.

The store has a slot for each column, with a lane for each case of the block. The workspace may be
wider: its slots then have a part for each of several clusters, which together are a tile.
A tile is `(addresses, first, count, valid)`: its clusters' addresses for port `p` begin at
`first + p * count`, and only the first `valid` of its clusters exist.

Binary variables are so common that loops over two entries are compiled apart, which unrolls them.
"""

from typing import Any

import numpy as np

from torchbp.backends.fused.encoding import (
    BOUND,
    CEILING,
    CHANGE,
    EXPONENT,
    FLOOR,
    HIGH,
    LIVE,
    LOW,
    REGISTERS,
    SCALE,
    Instruction,
)
from torchbp.backends.fused.memory import lanes_of, viewed_like
from torchbp.backends.fused.operations import admit
from torchbp.backends.fused.semiring import (
    add,
    distance,
    divide,
    from_weight,
    is_scaled,
    is_wide,
    lowest_nonzero,
    multiply,
    to_logs,
    to_weights,
    zero,
)
from torchbp.backends.fused.simd import maximum, minimum, spread, where
from torchbp.jit import inlined


@inlined
def _address(step: Any, tile: Any, cluster: int) -> int:
    addresses, first, count, _ = tile
    return addresses[np.uint64(first + step.left * count + cluster)]


@inlined
def _offset(step: Any, code: Any, entry: int) -> int:
    return code[np.uint64(step.places + entry)] * step.right


@inlined
def _in_a_row(work: Any, store: Any, step: Any, tile: Any) -> bool:
    """Whether a block is one case, and a whole tile's entries lie side by side as in a slot."""
    if lanes_of(store) > 1 or tile[3] < lanes_of(work):
        return False
    gaps = np.int32(0)
    for cluster in range(lanes_of(work)):
        gaps |= np.int32(_address(step, tile, cluster) - _address(step, tile, 0) - cluster)
    return gaps == 0


@inlined
def fetch(work: Any, store: Any, memory: Any, step: Any, code: Any, tile: Any) -> None:
    """Copy a port from `memory` into its operand."""
    operand, clusters = work + step.result, lanes_of(work) // lanes_of(store)
    if lanes_of(store) > 1 and tile[3] == clusters and step.count == 2:
        _fetch(work, store, memory, step, code, tile, clusters, 2)
    elif _in_a_row(work, store, step, tile):
        for entry in range(step.count):
            row = memory + (_address(step, tile, 0) + _offset(step, code, entry))
            operand[entry] = viewed_like(row, work)[0]
    elif tile[3] == clusters:
        _fetch(work, store, memory, step, code, tile, clusters, step.count)
    else:
        _fetch(work, store, memory, step, code, tile, tile[3], step.count)


@inlined
def _fetch(
    work: Any, store: Any, memory: Any, step: Any, code: Any, tile: Any, clusters: int, count: int
) -> None:
    for entry in range(count):
        parts = viewed_like(work + (step.result + entry), store)
        plane = memory + _offset(step, code, entry)
        for cluster in range(clusters):
            parts[cluster] = plane[_address(step, tile, cluster)]


@inlined
def measure(work: Any, step: Any) -> None:
    """Note the lowest and highest entry of an operand, none of whose entries is over 1.

    Plain arithmetic multiplies up the lows: no product in the stencil can fall below that bound.
    """
    operand = work + step.result
    high, low = spread(work[0], 0), spread(work[0], 1)
    for entry in range(0 if is_wide(work) else step.count):
        high, low = maximum(high, operand[entry]), lowest_nonzero(low, operand[entry])
    if is_scaled(work):
        operand[EXPONENT], operand[HIGH], operand[LOW] = 0, high, low
    else:
        work[BOUND] = work[BOUND] * low


@inlined
def admit_port(work: Any, step: Any, logs: bool) -> None:
    exponent = admit(work + step.result, step.count, logs, 0)
    if not is_scaled(work) and not is_wide(work):
        work[CEILING] = work[CEILING] + exponent
        work[BOUND] = work[BOUND] * minimum(work[step.result + LOW], 1)


@inlined
def publish(
    work: Any, store: Any, memory: Any, step: Any, code: Any, tile: Any, report: bool, logs: bool
) -> None:
    """Normalise an operand into its port: all zeros if all its entries are.

    A report is in weights or logs whatever the arithmetic.
    """
    source, total, low = work + step.result, _total(work, step), work[FLOOR]
    for entry in range(step.count):
        nonzero = source[entry] > zero(work)
        share = where(nonzero, divide(work, source[entry], total), zero(work))
        low = where(nonzero, minimum(share, low), low)
        if report:
            share = to_logs(work, share) if logs else to_weights(work, share)
        work[SCALE] = share
        scatter(work + SCALE, store, memory, step, code, tile, entry, False)
    work[FLOOR] = low


@inlined
def scatter(
    slot: Any, store: Any, memory: Any, step: Any, code: Any, tile: Any, entry: int, adds: bool
) -> None:
    """Put a slot into one entry of a port, or add it. A tile's clusters may share an address."""
    parts, plane = viewed_like(slot, store), memory + _offset(step, code, entry)
    for cluster in range(tile[3]):
        place = plane + _address(step, tile, cluster)
        place[0] = place[0] + parts[cluster] if adds else parts[cluster]


@inlined
def send(work: Any, store: Any, source: Any, step: Any, code: Any, tile: Any, job: Any) -> None:
    """Mix the normalised operand into its message, keeping the operand's zeros.

    `source` is the state that the stencil receives from.
    """
    clusters, judged = lanes_of(work) // lanes_of(store), job.tolerance > 0
    scale = divide(work, from_weight(work, 1 - job.damping), _total(work, step))
    low = work[step.result + LOW] if is_scaled(work) else work[BOUND]
    work[FLOOR], work[SCALE] = minimum(low * scale, work[FLOOR]), scale
    if judged:
        # The port before holds the message that comes back. Stencils leave these slots unused.
        port = step.left - 1
        back = Instruction(step.op, REGISTERS, port, step.right, step.count, step.places, 0)
        fetch(work, store, source, back, code, tile)

    mixing = step, code, from_weight(store, job.damping), judged
    parts = viewed_like(work, store)
    if _in_a_row(work, store, step, tile):
        _mix(work, 1, store + _address(step, tile, 0), step.count, mixing)
    elif lanes_of(store) > 1 and tile[3] == clusters and step.count == 2:
        for part in range(clusters):
            _mix(parts + part, clusters, store + _address(step, tile, part), 2, mixing)
    else:
        for part in range(tile[3]):
            _mix(parts + part, clusters, store + _address(step, tile, part), step.count, mixing)


@inlined
def _mix(part: Any, parts: int, message: Any, count: int, mixing: Any) -> None:
    """`part` points into slots that have so many `parts`. `Sweeping` defines the change."""
    step, code, damping, judged = mixing
    source, nothing = part + step.result * parts, zero(part)
    scale, live = part[SCALE * parts], part[LIVE * parts] > 0
    largest = weighted = mass = nothing
    for entry in range(count):
        place = viewed_like(message + _offset(step, code, entry), part)
        value, old = source[entry * parts], place[0]
        new = add(part, multiply(part, value, scale), multiply(part, old, damping))
        new = where(value > nothing, new, nothing)
        if judged:
            new, back = where(live, new, old), part[(REGISTERS + entry) * parts]
            gap, larger = distance(part, new, old), maximum(new, old)
            largest, weighted = maximum(gap, largest), maximum(multiply(part, gap, back), weighted)
            mass = add(part, mass, multiply(part, larger, back))
        place[0] = new
    if judged:
        change = to_weights(part, maximum(divide(part, weighted, mass), largest))
        before = part[CHANGE * parts]
        part[CHANGE * parts] = where(live, maximum(change, before), before)


@inlined
def _total(work: Any, step: Any) -> Any:
    total = work[step.result]
    for entry in range(1, step.count):
        total = add(work, total, work[step.result + entry])
    return total
