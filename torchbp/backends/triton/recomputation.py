"""Which results an unrolled kernel computes wherever they are needed, and does not hold.

The downward pass needs every operand of the upward one, and a thread has only 255 registers. What
does not fit is spilled to the card's memory, where a number costs more than some arithmetic does.
"""

from collections.abc import Sequence

from torchbp.backends.triton.circuit import Op, Row

# Holding one number is taken to cost as much as this many multiply-adds.
_HOLDING_COST = 8
# A circuit with so few cells has room for all that it holds at one time.
_FEW_CELLS = 400


def worth_recomputing(statements: Sequence[tuple[Op, list[Row]]]) -> set[int]:
    """The numbers of some statements. Any choice of sums and indicators gives the same answers."""
    makers = {row[0]: number for number, (_, rows) in enumerate(statements) for row in rows}
    if len(makers) <= _FEW_CELLS:
        return set()
    operands = [{makers[cell] for cell in _cells_read(*statement)} for statement in statements]
    last_use = {operand: user for user, used in enumerate(operands) for operand in used}
    work = [sum([len(terms) for *_, terms in rows]) for _, rows in statements]
    chosen: set[int] = set()

    def holding(number: int) -> int:
        return _HOLDING_COST * len(statements[number][1])

    def recomputing(number: int, when: int) -> int:
        cost = work[number]
        for operand in operands[number]:
            if operand in chosen:
                cost += recomputing(operand, when)
            # An index takes fewer registers than its indicators do.
            elif last_use[operand] < when and statements[operand][0] != Op.READ_INDEX:
                cost += holding(operand)
        return cost

    for number, when in sorted(last_use.items()):
        is_simple = statements[number][0] in (Op.SUM, Op.INDICATE)
        if is_simple and recomputing(number, when) < holding(number):
            chosen.add(number)
    return chosen


def _cells_read(op: Op, rows: Sequence[Row]) -> list[int]:
    """Without the shared ones. A pick's first candidate stands for them all."""
    cells = [left + offset for _, left, _, terms in rows for offset, _ in terms]
    if op == Op.PICK:
        cells += [right for _, _, right, _ in rows]
    elif op < Op.INDICATE:
        cells += [right + offset for _, _, right, terms in rows for _, offset in terms]
    return [cell for cell in cells if cell >= 0]
