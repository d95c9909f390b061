"""Writing a circuit out as the source of a kernel, with a variable for each cell.

A thread takes one case from its inputs to its outputs in registers, and shares no memory with any
other. Results leave in tiles, which the compiler turns over so that the stores coalesce.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count

from triton import next_power_of_2

from torchbp.backends.triton.circuit import ONE, SHARED, ZERO, Circuit, Op, Statement

_HEAD = """\
def unrolled(
    shared, again, once_more, indices, index_row, index_step, given, given_row, given_step, results,
    log_total, sure, sums, cases, log_scale: tl.float64, tables_sure, lanes: tl.constexpr,
):
    case = tl.program_id(0).to(tl.int64) * lanes + tl.arange(0, lanes)
    live = case < cases
    zero = tl.full((lanes,), 0, shared.dtype.element_ty)
    one, tally = zero + 1, zero.to(tl.float64)
    lost = (zero != 0) | (tables_sure == 0)"""
_TAIL = [
    "store(log_total + case, tally + log_scale, live)",
    "store(sure + case, ~lost, live)",
]
# One pointer under three names. Seeing a load repeated, the compiler would hold a table's entries
# from the upward pass to the downward one, and spill them, where reading them again is cheaper.
ALIASES = "shared", "again", "once_more"
# Columns read or written at a time: two sectors of memory in float32.
_TILE = 16
_PAIRWISE = {
    Op.DIVIDE: "safe_quotient({0}, {1})",
    Op.ADD: "{0} + {1}",
    Op.SUBTRACT: "{0} - {1}",
    Op.EXP: "exp_less({0}, {1})",
}
_NONZERO = {Op.DIVIDE: "({0} != 0) & ({1} != 0)", Op.EXP: "{0} > -INFINITY"}

Row = tuple[int, int, int, list[list[int]]]  # The result, left and right address, and the terms.


def source_of(circuit: Circuit, guarded: bool) -> str:
    """If not `guarded`, nothing looks for underflow, and only trust makes a case sure."""
    return "\n    ".join([_HEAD, *_Writer(circuit, guarded).lines, *_TAIL]) + "\n"


class _Writer:
    def __init__(self, circuit: Circuit, guarded: bool) -> None:
        self.lines: list[str] = []
        self._guarded, self._numbers = guarded, count()
        self._names = {int(ZERO.at[0]): "zero", int(ONE.at[0]): "one"}
        self._loaded: dict[int, str] = {}  # The shared cells that this statement has loaded.
        self._loads = Counter[int]()
        self._states: dict[int, int] = {}  # How many a cell that holds a state can have.
        self._exact = {"one"}  # Zeros and ones, which no product loses by.
        for statement in circuit.statements:
            op, rows = statement.op, list(_rows(statement))
            self._loaded.clear()
            if op in (Op.READ, Op.READ_INDEX):
                self._read(op, [row[0] for row in rows])
            elif op in (Op.WRITE, Op.WRITE_LOG, Op.COLLECT):
                self._write(op, [self._cell(row[1]) for row in rows], self._cell(rows[0][2]))
            else:
                for row in rows:
                    self._row(op, *row)

    def _let(self, expression: str) -> str:
        name = f"v{next(self._numbers)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def _cell(self, address: int) -> str:
        if address in self._names:
            return self._names[address]
        if address not in self._loaded:
            self._loads[address] += 1
            pointer = ALIASES[self._loads[address] % len(ALIASES)]
            self._loaded[address] = self._let(
                f"shared_entry({pointer} + {address - SHARED}, lanes)"
            )
        return self._loaded[address]

    def _watch(self, name: str, nonzero: str) -> str:
        if self._guarded:
            self.lines.append(f"lost |= is_lost({name}, {nonzero})")
        return name

    def _row(self, op: Op, result: int, left: int, right: int, terms: list[list[int]]) -> None:
        if op == Op.PICK:
            self._names[result] = self._picked(right, [(left + at, by) for at, by in terms])
        elif op < Op.PICK:
            pairs = [(self._cell(left + i), self._cell(right + j)) for i, j in terms]
            self._names[result] = self._reduced(op, pairs)
            self._states[result] = len(terms)
        elif op in _PAIRWISE:
            operands = self._cell(left), self._cell(right)
            name = self._let(_PAIRWISE[op].format(*operands))
            self._names[result] = self._watch(name, _NONZERO.get(op, "False").format(*operands))
        elif op == Op.TRUST:
            doubted = "lost & " * self._guarded
            self.lines.append(f"lost = {doubted}~({self._cell(left)} > {self._cell(right)})")
        else:
            self._with_number(op, result, self._cell(left), right)

    def _with_number(self, op: Op, result: int, value: str, number: int) -> None:
        if op == Op.INDICATE:
            allowed = f"(({value} == {number}) | ({value} == -1)).to(zero.dtype)"
            self._names[result] = self._let(allowed)
            self._exact.add(self._names[result])
        elif op == Op.CLAMP:
            self._names[result] = self._let(f"tl.minimum(tl.maximum({value}, 0), {number - 1})")
            self._states[result] = number
        else:
            log = "tl.log" * (op == Op.TALLY_LOG)
            self.lines.append(f"tally += {log}({value}.to(tl.float64)) * {number}")

    def _reduced(self, op: Op, pairs: Sequence[tuple[str, str]]) -> str:
        if not pairs:
            return "zero"
        if op in (Op.ARGMAX, Op.DRAW):
            return self._chosen(op, [weight for weight, _ in pairs], pairs[0][1])
        if op == Op.PEAK:
            total, terms = pairs[0][1], [value for value, _ in pairs]
        else:
            total, *terms = [self._product(*pair) for pair in pairs]
        for term in terms:
            total = self._let(
                f"{total} + {term}" if op == Op.SUM else f"tl.maximum({total}, {term})"
            )
        if self._loaded and total not in [left for left, _ in pairs]:
            total = self._let(f"pinned({total})")
        return self._watch(total, "False") if terms and op == Op.SUM else total

    def _product(self, left: str, right: str) -> str:
        if right == "one":
            return left
        product = self._let(f"{left} * {right}")
        if left in self._exact or right in self._exact:
            return product
        return self._watch(product, f"({left} != 0) & ({right} != 0)")

    def _chosen(self, op: Op, weights: Sequence[str], bar: str) -> str:
        state = "zero"
        for number, weight in enumerate(weights):
            takes = f"({weight} > 0) & ({bar} >= 0)" if op == Op.DRAW else f"{weight} > {bar}"
            state = self._let(f"tl.where({takes}, {number}, {state})")
            bar = self._let(
                f"{bar} - {weight}" if op == Op.DRAW else f"tl.maximum({bar}, {weight})"
            )
        return state

    def _picked(self, address: int, picks: Sequence[tuple[int, int]]) -> str:
        if not picks:
            return self._cell(address)
        if address < 0:
            offsets = [f"{self._cell(state)}.to(tl.int32) * {stride}" for state, stride in picks]
            return self._let(f"load(shared + ({address - SHARED} + {' + '.join(offsets)}), live)")
        # Registers have no addresses, so each candidate is tried.
        (state, stride), *others = picks
        picked = self._picked(address, others)
        for number in range(1, self._states[state]):
            candidate = self._picked(address + number * stride, others)
            picked = self._let(f"tl.where({self._cell(state)} == {number}, {candidate}, {picked})")
        return picked

    def _read(self, op: Op, cells: Sequence[int]) -> None:
        matrix = (
            "given, given_row, given_step" if op == Op.READ else "indices, index_row, index_step"
        )
        for first in range(0, len(cells), _TILE):
            some = cells[first : first + _TILE]
            width = max(2, next_power_of_2(len(some)))
            tile = f"load_tile({matrix}, case, live, {first}, {len(cells)}, {width})"
            self._take_apart(self._let(f"{tile}.to(zero.dtype)"), width, some)

    def _take_apart(self, tile: str, width: int, cells: Sequence[int]) -> None:
        if width == 1 and cells:
            self._names[cells[0]] = tile
        elif cells:
            even, odd = (f"v{next(self._numbers)}" for _ in range(2))
            self.lines.append(f"{even}, {odd} = split_columns({tile})")
            self._take_apart(even, width // 2, cells[::2])
            self._take_apart(odd, width // 2, cells[1::2])

    def _write(self, op: Op, names: Sequence[str], total: str) -> None:
        for first in range(0, len(names), _TILE):
            some = names[first : first + _TILE]
            padding = ["zero"] * (max(2, next_power_of_2(len(some))) - len(some))
            tile = self._put_together([*some, *padding])
            span = f"{first}, {len(names)}"
            if op == Op.COLLECT:
                self.lines.append(f"collect_tile(sums, {tile}, live & ~lost, {span})")
            else:
                tile = f"tl.log({tile})" if op == Op.WRITE_LOG else tile
                possible = f"{total} != 0"
                self.lines.append(f"store_tile(results, case, live, {tile}, {possible}, {span})")

    def _put_together(self, names: Sequence[str]) -> str:
        if len(names) == 1:
            return names[0]
        even, odd = self._put_together(names[::2]), self._put_together(names[1::2])
        return self._let(f"join_columns({even}, {odd})")


def _rows(statement: Statement) -> Iterator[Row]:
    _, _, pattern, *roles = statement
    places, terms = max(map(len, roles)), pattern.terms.tolist()
    for bases in zip(*[role.repeat(places // len(role)).tolist() for role in roles], strict=True):
        for result, first, length, left, right in pattern.rows.tolist():
            yield (
                bases[0] + result,
                bases[1] + left,
                bases[2] + right,
                terms[first : first + length],
            )
