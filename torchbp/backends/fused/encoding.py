"""A plan as the integer tables that drive the kernel.

The workspace is an array of slots, each holding one number for every case of a block. It begins
with `REGISTERS` slots of running state. Then come the staged columns of the inputs and outputs,
and then the operands, whose slots are reused once they have been read. Shared tables lie in a
second array of one-lane slots.

An operand's address is that of its first entry, and its header is the `HEADER` slots before that.

Headers are kept in scaled arithmetic alone.

A contraction runs one pattern at several offsets: those of a repeat plus those of a bundle member.
In `code` it has, in this order:

- its repeats, `REPEAT` numbers each: an offset for the result, the left and the right operand, and
  whether to add to the result in place of setting it;
- its bundles' members, `BUNDLE` numbers each: the three offsets and the kind of bundle;
- its pattern: runs of equally long rows, ended by a zero. A run is `RUN` numbers: the count of
  rows, their length, and whether they add to the result. Each row is then the entry of the result,
  and a left and a right entry for each term.

A small contraction has no repeats or bundles, and runs its pattern once.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

# An operand stands for its entries times 2 ** EXPONENT. HIGH is its largest entry, and LOW is at
# most its smallest one that is not zero.
EXPONENT, HIGH, LOW = -1, -2, -3
HEADER = 3

# The least that any product may have come to; the largest entry made; and the sum of the exponents
# that bound the per-case inputs.
FLOOR, PEAK, CEILING = range(3)
# The first two as the instructions common to all blocks left them.
COMMON_FLOOR, COMMON_PEAK = range(3, 5)
# In message passing, for one tile: the product of its inputs' lows, 1 in lanes that count, and a
# value on its way out.
BOUND, LIVE, SCALE = range(5, 8)
# For a block: each lane's cluster within a tile; 1 until its case stops; the sweep's largest change
# to a message; the lowest floor so far; and the total, as PRODUCT * 2 ** POWER.
CLUSTER, ACTIVE, CHANGE, RISK, PRODUCT, POWER = range(8, 14)
# In a plan that collects, LIVE is 1 in the lanes that may, and this in those that have.
COLLECTED = 14
REGISTERS = 15

REPEAT = 4
BUNDLE = 4
RUN = 3


class Bundle(IntEnum):
    """Runs of a pattern that share operands, and are done together."""

    SINGLE = 0
    LEFTS = 1  # Four members with one right operand.
    RIGHTS = 2  # Four with one left operand.
    SQUARE = 3  # Sixteen: four lefts, varying fastest, with each of four rights.


class Op(IntEnum):
    CONTRACT = 0  # result, left, right; `count` repeats at `places`; `pattern`
    CONTRACT_SHARED = 1  # The same, with `right` among the shared tables.
    COPY_SHARED = 2  # result, from `count` entries of the shared table `left`
    GATHER = 3  # result, from `count` staged columns, `left` plus each of `places`
    GATHER_LOGS = 4
    INDICATE = 5  # result, for the staged column `left` and the `count` states at `places`
    EMIT = 6  # `count` staged columns from `result` on, from the entries at `places` of `left`
    # In a stencil, these and the gathers and INDICATE name a port as `left`, and its stride as
    # `right`. They pair the `count` entries of `result` with the port's entries at `places`.
    READ_TABLE = 7
    RECEIVE = 8
    SEND = 9
    SET = 10
    REPORT = 11
    LOOK_UP = 12  # result, of `count` entries, from the shared table `right`; `places`
    CLEAR = 13  # `count` staged columns from `result` on
    # Those of gradient plans.
    ADD = 14  # result, left, right, of `count` entries each
    SEED = 15  # result, for the source `right` and the staged columns `left` plus `places`
    SEED_TOTAL = 16  # result, from the staged column `left`
    DELIVER = 17  # to the staged columns `result` plus `places`, from `left` over the total `right`
    COLLECT = 18  # The same, summed over the lanes, to those columns of the block's `sums`.
    # Those of plans that choose.
    MAXIMISE = 19
    MAXIMISE_SHARED = 20
    SELECT = 21  # `count` weights in result, from left and right; `places`
    SELECT_SHARED = 22


class Instruction(NamedTuple):
    op: int
    result: int
    left: int
    right: int
    count: int  # type: ignore[assignment]
    places: int
    pattern: int


INSTRUCTION = np.dtype([(field, np.int64) for field in Instruction._fields])
# Where a shared table goes, how many entries it has, and whether they are given as logs.
SHARED_TABLE = np.dtype([(field, np.int64) for field in ("address", "count", "log")])


class Layout(NamedTuple):
    """Addresses in the workspace, and how many instructions are common to all blocks."""

    indices: int
    per_case: int
    marginals: int
    gradient: int
    total: int
    common: int


class Matrix(NamedTuple):
    """A `[cases, columns]` input, contiguous along one of its axes."""

    address: int
    columns: int
    row_bytes: int
    column_bytes: int
    integer_size: int  # 0 for floats of the workspace's type.


class Block(NamedTuple):
    cases: int
    sums: np.ndarray  # float64: the shared gradient so far, in a plan that collects it. Else empty.


class Results(NamedTuple):
    """The addresses of the contiguous outputs, and what to put there."""

    marginals: int
    columns: int
    log_total: int
    sure: int
    log: bool
    least_trusted: float  # The log total, less the ceiling, above which underflow is harmless.
    sign: float  # Of the seeds that a gradient plan takes in wide arithmetic.
