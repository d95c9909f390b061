"""A check, from a circuit's tables alone, that the rows of each level may run in any order."""

from itertools import pairwise

import numpy as np

from torchbp.backends.triton.circuit import Op

WITHOUT_RESULT = {Op.TRUST, Op.WRITE, Op.WRITE_LOG, Op.COLLECT, Op.TALLY, Op.TALLY_LOG, Op.JUDGE}
BY_ROW_NUMBER = {Op.READ, Op.READ_INDEX, Op.WRITE, Op.WRITE_LOG, Op.COLLECT}


def accesses(op, rows, terms):
    """The cells that a task reads, and those that it writes. A message that is sent is read only
    by its own row, so counts as written."""
    result, first, length, left, right = rows.T.astype(np.int64)
    written = result[:0] if op in WITHOUT_RESULT else result
    if op > Op.SEND:
        return [left] if op >= Op.INDICATE else [left, right], written
    row = np.repeat(np.arange(len(rows)), length)
    offsets = terms[first[row] + np.arange(len(row)) - (np.cumsum(length) - length)[row]]
    lefts, rights = left[row] + offsets[:, 0], right[row] + offsets[:, 1]
    if op == Op.SEND:
        return [lefts, result[row] + offsets[:, 1]], rights
    # A pick's source is one buffer, whose other cells come and go with this one.
    return [lefts, right if op == Op.PICK else rights], written


def check_levels(assembly, lasting):
    filled = np.arange(assembly.slots) < lasting
    ops = assembly.tasks[:, 0].tolist()
    assert all(ops.count(op) <= 1 for op in BY_ROW_NUMBER), "Columns would be numbered twice."
    for start, stop in pairwise(assembly.levels):
        read, written = [], []
        for op, begin, end in assembly.tasks[start:stop]:
            rows = assembly.rows[begin:end]
            assert (np.diff(rows[:, 2]) <= 0).all(), "A tile's first row must be its longest."
            reads, writes = accesses(op, rows, assembly.terms)
            read, written = read + reads, [*written, writes]
        read, written = np.concatenate(read), np.concatenate(written)
        assert filled[read[read >= 0]].all(), "A cell is read before it is written."
        assert (written >= 0).all(), "A shared cell is written."
        assert len(np.unique(written)) == len(written), "Two rows write one cell."
        assert not np.isin(written, read).any(), "One row reads a cell while another writes it."
        filled[written] = True
