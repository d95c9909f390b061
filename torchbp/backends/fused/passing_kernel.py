"""The kernel of message passing: it takes a block of cases through setup, sweeps and report.

`torchbp.backends.fused.ports` describes the store and the tiles. `lanes` is the workspace's
registers as plain numbers, `[registers, clusters of a tile, cases]`.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from torchbp.backends.fused.contraction import contract
from torchbp.backends.fused.encoding import (
    ACTIVE,
    BOUND,
    CEILING,
    CHANGE,
    CLUSTER,
    EXPONENT,
    FLOOR,
    LIVE,
    PEAK,
    POWER,
    PRODUCT,
    RISK,
    Matrix,
    Op,
)
from torchbp.backends.fused.float_mode import FLUSH_TO_ZERO, swap_float_mode
from torchbp.backends.fused.floats import LN2, exponent_of, normal_exponent, power_of_two, tiny
from torchbp.backends.fused.matrices import read_matrix, write_matrix
from torchbp.backends.fused.memory import itemsize_of, lanes_of, maximises, maximising, slots_of
from torchbp.backends.fused.operations import decoded, indicate
from torchbp.backends.fused.ports import admit_port, fetch, measure, publish, send
from torchbp.backends.fused.semiring import is_scaled, is_wide
from torchbp.backends.fused.simd import minimum, where
from torchbp.jit import inlined, kernel

# `count` places of one stencil, whose instructions are `start` to `stop`.
BATCH = np.dtype(
    [(field, np.int64) for field in ("start", "stop", "total", "sign", "first", "count")]
)


class Script(NamedTuple):
    steps: np.ndarray
    code: np.ndarray
    batches: np.ndarray  # Those of the setup, then of a sweep, then of the report.
    addresses: np.ndarray
    sweep_start: int
    report_start: int
    uniform: np.ndarray  # The first value of each message entry.


class Store(NamedTuple):
    """Where each region begins. The state is at 0."""

    state_columns: int
    copy: int  # Of the state, which an overlapping sweep reads. 0 where there is none.
    indices: int
    per_case: int
    marginals: int
    marginal_columns: int


class Job(NamedTuple):
    indices: Matrix
    per_case: Matrix
    messages: Matrix  # With no columns, messages start uniform.
    messages_out: int  # 0 if they are not wanted.
    marginals: int
    log: bool
    log_scale: float  # Taken out of the shared tables.
    sweeps: int
    damping: float
    tolerance: float


class Memory(NamedTuple):
    work: np.ndarray
    lanes: np.ndarray
    store: np.ndarray
    shared: np.ndarray


# Each answers a `span` of cases: its start, its stop and a flag that cancels it. `results` are the
# log totals, sure and sweeps.


@kernel
def pass_sums(
    memory: Memory, script: Script, layout: Store, job: Job, results: Any, span: Any
) -> None:
    _pass(slots_of(memory.work), memory, script, layout, job, results, span)


@kernel
def pass_maxima(
    memory: Memory, script: Script, layout: Store, job: Job, results: Any, span: Any
) -> None:
    _pass(maximising(slots_of(memory.work)), memory, script, layout, job, results, span)


@inlined
def _pass(
    semiring: Any, memory: Any, script: Script, layout: Store, job: Job, results: Any, share: Any
) -> None:
    """`semiring` is the workspace as contractions see it."""
    work, store, shared = slots_of(memory.work), slots_of(memory.store), slots_of(memory.shared)
    (log_totals, sure, sweeps), (start, stop, cancelled), lanes = results, share, memory.lanes
    float_mode = swap_float_mode(FLUSH_TO_ZERO)
    for cluster in range(lanes.shape[1]):
        lanes[CLUSTER, cluster] = cluster
    for first in range(start, stop, lanes_of(store)):
        cases = min(stop - first, lanes_of(store))
        for column in range(0 if job.messages.columns else len(script.uniform)):
            store[column] = script.uniform[column]
        inputs = (0, job.messages), (layout.indices, job.indices), (layout.per_case, job.per_case)
        for address, matrix in inputs:
            read_matrix(store + address, matrix, first, cases)
        work[RISK], work[PRODUCT], work[POWER] = np.inf, 0 if is_wide(work) else 1, 0
        sweeps[first : first + cases] = 0

        # The phases share one call, so that the instructions are compiled once.
        phase, active = 0, cases
        while phase < job.sweeps + 2 and not cancelled[0]:
            sweeping, source = 0 < phase <= job.sweeps, 0
            span = script.report_start, len(script.batches)
            if sweeping:
                span, source = (script.sweep_start, script.report_start), layout.copy
                for column in range(layout.state_columns if source else 0):
                    store[source + column] = store[column]
            else:
                work[ACTIVE] = 1
                span = span if phase else (0, script.sweep_start)
            work[CHANGE] = 0
            for batch in range(*span):
                slots, states = (work, semiring, store, shared), (source, 0)
                run_batch(_no_other, slots, script, layout, job, script.batches[batch], states)
            if sweeping:
                active = _judge(lanes, sweeps[first : first + cases], job, _least_sure(work))
            phase = phase + 1 if active else max(phase + 1, job.sweeps + 1)

        for case in range(cases):
            sure[first + case] = lowest(lanes[RISK, :, case]) > _least_sure(work)
            log_totals[first + case] = _log_total(work, lanes, case, job.log_scale)
        row = first * itemsize_of(store)
        address = job.marginals + row * layout.marginal_columns
        write_matrix(store + layout.marginals, address, layout.marginal_columns, cases)
        if job.messages_out and active:
            columns = len(script.uniform)
            write_matrix(store, job.messages_out + row * columns, columns, cases)
    swap_float_mode(float_mode)


@inlined
def _no_other(
    work: Any, store: Any, step: Any, code: Any, tile: Any, layout: Any, job: Job, sign: int
) -> None:
    pass


@inlined
def _least_sure(work: Any) -> float:
    return -1.0 if is_wide(work) else tiny(work[0])


@inlined
def lowest(values: Any) -> float:
    low = np.inf
    for value in values:
        low = min(low, value)
    return low


@inlined
def _judge(lanes: Any, sweeps: Any, job: Job, least_sure: float) -> int:
    """Count a sweep for each active case and stop those that are done. Returns how many go on."""
    active = 0
    for case in range(len(sweeps)):
        if lanes[ACTIVE, 0, case]:
            change = 0.0
            for cluster in range(lanes.shape[1]):
                change = max(change, lanes[CHANGE, cluster, case])
            converged = change < job.tolerance * (1 - job.damping)
            sweeps[case] = 1 - sweeps[case] if converged else sweeps[case] - 1
            going = not converged and lowest(lanes[RISK, :, case]) > least_sure
            lanes[ACTIVE, :, case] = going
            active += going
    return active


@inlined
def _log_total(work: Any, lanes: Any, case: int, log_scale: float) -> float:
    total = log_scale
    for cluster in range(lanes.shape[1]):
        product = np.float64(lanes[PRODUCT, cluster, case])
        total += product if is_wide(work) else math.log(product) + lanes[POWER, cluster, case] * LN2
    return total if math.isfinite(total) else -np.inf


@inlined
def run_batch(
    execute_other: Any, slots: Any, script: Script, layout: Any, job: Job, batch: Any, states: Any
) -> None:
    """`states` are the addresses of the state to read and of the one to write."""
    (work, semiring, store, shared), (source, target) = slots, states
    clusters, code = lanes_of(work) // lanes_of(store), script.code
    for done in range(0, batch.count, clusters):
        valid = min(batch.count - done, clusters)
        tile = script.addresses, batch.first + done, batch.count, valid
        work[LIVE] = where(work[CLUSTER] < valid, work[ACTIVE], 0)
        work[FLOOR], work[BOUND], work[PEAK], work[CEILING] = 1, 1, 0, 0
        for index in range(batch.start, batch.stop):
            step = decoded(script.steps, index)
            operand = work + step.result
            if step.op == (Op.MAXIMISE.value if maximises(semiring) else Op.CONTRACT.value):
                contract(semiring, semiring + step.right, step, code)
            elif step.op == Op.RECEIVE.value:
                fetch(work, store, store + source, step, code, tile)
                measure(work, step)
            elif step.op == Op.SEND.value:
                send(work, store + target, store + source, step, code, tile, job)
            elif step.op == Op.READ_TABLE.value:
                fetch(work, store, shared, step, code, tile)
                measure(work, step)
            elif step.op in (Op.SET.value, Op.REPORT.value):
                report = step.op == Op.REPORT.value
                memory = store + (layout.marginals if report else target)
                publish(work, store, memory, step, code, tile, report, job.log)
            elif step.op >= Op.ADD.value:
                execute_other(work, store, step, code, tile, layout, job, batch.sign)
            else:
                observed = step.op == Op.INDICATE.value
                memory = store + (layout.indices if observed else layout.per_case)
                fetch(work, store, memory, step, code, tile)
                if observed:
                    indicate(work, operand[0], step, code)
                else:
                    admit_port(work, step, step.op == Op.GATHER_LOGS.value)
        _close_tile(work, batch)


@inlined
def _close_tile(work: Any, batch: Any) -> None:
    """Fold a tile's guard and totals into those of its cases."""
    live = work[LIVE] > 0
    if not is_wide(work):
        floor = where(work[PEAK] < np.inf, minimum(work[FLOOR], work[BOUND]), 0)
        work[RISK] = where(live, minimum(floor, work[RISK]), work[RISK])
    if batch.sign == 0:
        return
    total, product = work[batch.total], work[PRODUCT]
    if is_wide(work):
        work[PRODUCT] = where(live, product + total * batch.sign, product)
        return
    # The product stays near 1, and its power of two is counted exactly.
    shift = normal_exponent(0 - exponent_of(total))
    total = total * power_of_two(shift)
    power = (work[batch.total + EXPONENT] if is_scaled(work) else work[CEILING]) - shift
    product = where(live, product * total if batch.sign > 0 else product / total, product)
    shift = normal_exponent(0 - exponent_of(product))
    work[PRODUCT] = product * power_of_two(shift)
    work[POWER] = work[POWER] + where(live, power * batch.sign, 0) - shift
