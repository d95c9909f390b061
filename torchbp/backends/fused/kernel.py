"""The kernel: it takes a block of cases, one in each lane, through the whole of a plan.

`torchbp.backends.fused.encoding` describes the memory and the instructions.
"""

from typing import Any, NamedTuple

import numpy as np

from torchbp.backends.fused.contraction import contract
from torchbp.backends.fused.derivatives import differentiate
from torchbp.backends.fused.encoding import (
    CEILING,
    COLLECTED,
    COMMON_FLOOR,
    COMMON_PEAK,
    EXPONENT,
    FLOOR,
    LIVE,
    PEAK,
    Block,
    Layout,
    Matrix,
    Op,
    Results,
)
from torchbp.backends.fused.float_mode import FLUSH_TO_ZERO, swap_float_mode
from torchbp.backends.fused.floats import LN2, exponent_of, log, normal_exponent, power_of_two
from torchbp.backends.fused.matrices import read_matrix, write_first, write_flags, write_matrix
from torchbp.backends.fused.memory import itemsize_of, lanes_of, slots_of
from torchbp.backends.fused.operations import admit, decoded, emit, indicate, is_exact
from torchbp.backends.fused.picking import choose, look_up
from torchbp.backends.fused.semiring import headroom, is_scaled, is_wide
from torchbp.backends.fused.simd import leading_true, spread, sum_first, where
from torchbp.jit import inlined, kernel


@kernel
def admit_tables(shared_array: np.ndarray, tables: np.ndarray, top: int) -> None:
    shared = slots_of(shared_array)
    for table in tables:
        admit(shared + table.address, table.count, table.log != 0, top)


class Job(NamedTuple):
    steps: np.ndarray
    code: np.ndarray
    layout: Layout
    indices: Matrix
    per_case: Matrix
    results: Results


class Span(NamedTuple):
    start: int
    stop: int
    fresh: bool  # If not, the workspace still holds the results of the common instructions.
    cancelled: np.ndarray
    gradient: np.ndarray  # float64, to which each sure case adds its shared gradient
    sums: np.ndarray  # Zeros, for `Block`.


# Each kind of plan has a kernel of its own, so that none is compiled with instructions to spare.
# Each answers a span of cases, and says whether all are sure and possible.


@kernel
def run_sums(work: np.ndarray, shared: np.ndarray, job: Job, span: Span) -> bool:
    return _run(_no_other_instruction, work, shared, job, span)


@kernel
def run_gradient(work: np.ndarray, shared: np.ndarray, job: Job, span: Span) -> bool:
    return _run(differentiate, work, shared, job, span)


@kernel
def run_choices(work: np.ndarray, shared: np.ndarray, job: Job, span: Span) -> bool:
    return _run(choose, work, shared, job, span)


@inlined
def _no_other_instruction(
    work: Any, shared: Any, step: Any, code: Any, results: Results, block: Block
) -> None:
    pass


@inlined
def _run(execute_other: Any, work_array: Any, shared_array: Any, job: Job, span: Span) -> bool:
    steps, code, layout, indices, per_case, results = job
    first, stop, fresh, cancelled, gradient, sums = span
    work, shared = slots_of(work_array), slots_of(shared_array)
    float_mode = swap_float_mode(FLUSH_TO_ZERO)
    settled, work[LIVE] = True, 1
    while first < stop and not cancelled[0]:
        block = Block(min(stop - first, lanes_of(work)), sums)
        for address, matrix in ((layout.indices, indices), (layout.per_case, per_case)):
            read_matrix(work + address, matrix, first, block.cases)
        if fresh:
            work[COMMON_FLOOR], work[COMMON_PEAK] = np.inf, 0
        work[FLOOR], work[PEAK] = work[COMMON_FLOOR], work[COMMON_PEAK]
        work[CEILING], work[COLLECTED] = 0, 0
        for index in range(0 if fresh else layout.common, len(steps)):
            if cancelled[0]:
                break
            step = decoded(steps, index)
            if step.op < Op.ADD.value:
                _execute(work, shared, step, code, results.log)
            else:
                execute_other(work, shared, step, code, results, block)
            if index < layout.common:
                work[COMMON_FLOOR], work[COMMON_PEAK] = work[FLOOR], work[PEAK]
        fresh = False
        if _add_gradient(work, layout, block, gradient):
            settled &= _finish(work, layout, results, first, block.cases)
            first += lanes_of(work)
    swap_float_mode(float_mode)
    return settled


@inlined
def _execute(work: Any, shared: Any, step: Any, code: Any, logs: bool) -> None:
    if step.op == Op.CONTRACT.value:
        contract(work, work + step.right, step, code)
    elif step.op == Op.CONTRACT_SHARED.value:
        contract(work, shared + step.right, step, code)
    elif step.op == Op.INDICATE.value:
        indicate(work, work[step.left], step, code)
    elif step.op == Op.EMIT.value:
        emit(work, step, code, logs)
    elif step.op == Op.LOOK_UP.value:
        look_up(work, shared, step, code)
    elif step.op == Op.CLEAR.value:
        for column in range(step.count):
            work[step.result + column] = 0
    elif step.op == Op.COPY_SHARED.value:
        for entry in range(step.count):
            work[step.result + entry] = shared[step.left + entry]
    else:
        for entry in range(step.count):
            work[step.result + entry] = work[step.left + code[step.places + entry]]
        top = headroom(work) if is_scaled(work) else 0
        ceiling = admit(work + step.result, step.count, step.op == Op.GATHER_LOGS.value, top)
        work[CEILING] = work[CEILING] + ceiling


@inlined
def _add_gradient(work: Any, layout: Layout, block: Block, gradient: Any) -> bool:
    """That of a block's sure cases. False if the block must first be run again, on those alone."""
    sure, (cases, sums) = is_exact(work), block
    if not len(sums):
        for column in range(len(gradient)):
            gradient[column] += sum_first(where(sure, work[layout.gradient + column], 0), cases)
        return True
    spoilt = sum_first(where(sure, 0, work[COLLECTED]), cases) > 0
    for column in range(len(sums)):
        gradient[column] += 0 if spoilt else sums[column]
        sums[column] = 0
    work[LIVE] = where(sure, 1, spread(work[0], 0 if spoilt else 1))
    return not spoilt


@inlined
def _finish(work: Any, layout: Layout, results: Results, first: int, cases: int) -> bool:
    """Write a block's results, and say whether all are sure and possible."""
    total = log_total = work[layout.total]
    sure = spread(total, 1) > 0
    if not is_wide(work):
        # Joining the exponents first keeps the headroom from cancelling digits.
        shift = normal_exponent(0 - exponent_of(total))
        exponent = work[layout.total + EXPONENT] if is_scaled(work) else work[CEILING]
        log_total = log(total * power_of_two(shift)) + (exponent - shift) * LN2
        sure = log_total - work[CEILING] * LN2 > results.least_trusted
    if is_scaled(work):
        sure = (sure & (work[PEAK] < np.inf)) | is_exact(work)

    itemsize = itemsize_of(work)
    address = results.marginals + first * results.columns * itemsize
    write_matrix(work + layout.marginals, address, results.columns, cases)
    write_first(results.log_total + first * itemsize, log_total, cases)
    write_flags(results.sure + first, sure, cases)
    return leading_true(sure & (log_total > -np.inf)) >= cases
