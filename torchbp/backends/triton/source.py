"""Writing a circuit out as the source of a kernel, with a variable for each cell.

A thread takes one case from its inputs to its outputs in registers, and shares no memory with any
other. Results leave in tiles, which the compiler turns over so that the stores coalesce.

Seeing a load or a product repeated, the compiler would hold the first one's value, and spill it. So
each repeat adds its own multiple of `nought`, an argument that the compiler cannot know to be 0.
The commonest lines call no helper, since the time to inline calls grows faster than their number.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import count

from triton import knobs, next_power_of_2

from torchbp.backends.triton.circuit import ONE, SHARED, ZERO, Circuit, Op, Row
from torchbp.backends.triton.recomputation import worth_recomputing

_HEAD = """\
def unrolled(
    shared, nought, indices, index_row, index_step, given, given_row, given_step, results,
    log_total, sure, sums, cases, log_scale: tl.float64, tables_sure, lanes: tl.constexpr,
):
    case = tl.program_id(0).to(tl.int64) * lanes + tl.arange(0, lanes)
    live = case < cases
    zero = tl.full((lanes,), 0, shared.dtype.element_ty)
    one, tally = zero + 1, zero.to(tl.float64)
    lost = (zero != 0) | (tables_sure == 0)
    move: tl.constexpr = "mov.b64 $0, $1;" if zero.dtype == tl.float64 else "mov.b32 $0, $1;"
    registers: tl.constexpr = "=d,d" if zero.dtype == tl.float64 else "=f,f"
"""
_TAIL = [
    "store(log_total + case, tally + log_scale, live)",
    "store(sure + case, (~lost).to(tl.int8), live)",
]
# Columns read or written at a time: two sectors of memory in float32.
_TILE = 16
_PAIRWISE = {
    Op.DIVIDE: "safe_quotient({0}, {1})",
    Op.ADD: "{0} + {1}",
    Op.SUBTRACT: "{0} - {1}",
    Op.EXP: "exp_less({0}, {1})",
}
_NONZERO = {Op.DIVIDE: "({0} != 0) & ({1} != 0)", Op.EXP: "{0} > -INFINITY"}


def source_of(circuit: Circuit, guarded: bool) -> str:
    """If not `guarded`, nothing looks for underflow, and only trust makes a case sure."""
    return "\n    ".join([_HEAD.rstrip(), *_Writer(circuit, guarded).lines, *_TAIL]) + "\n"


class _Writer:
    def __init__(self, circuit: Circuit, guarded: bool) -> None:
        self.lines: list[str] = []
        self._guarded, self._numbers = guarded, count()
        self._names = {int(ZERO.at[0]): "zero", int(ONE.at[0]): "one"}
        self._recipes: dict[int, tuple[Op, Row]] = {}  # Of the cells that are not held.
        self._fleeting: dict[int, str] = {}  # Those, and shared cells, as this statement has them.
        self._repeats = Counter[int]()
        self._disguises: dict[str, str] = {}
        self._states: dict[int, int] = {}  # How many a cell that holds a state can have.
        self._exact = {"one"}  # Zeros and ones, which no product loses by.
        statements = [(statement.op, list(statement.rows())) for statement in circuit.statements]
        recomputed = worth_recomputing(statements)
        for number, (op, rows) in enumerate(statements):
            self._fleeting.clear()
            if op in (Op.READ, Op.READ_INDEX):
                self._read(op, [row[0] for row in rows])
            elif op in (Op.WRITE, Op.WRITE_LOG, Op.COLLECT):
                self._write(op, [self._cell(row[1]) for row in rows], self._cell(rows[0][2]))
            elif number in recomputed:
                self._recipes |= {row[0]: (op, row) for row in rows}
            else:
                for row in rows:
                    self._row(op, *row)

    def _let(self, expression: str) -> str:
        name = f"v{next(self._numbers)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def _pinned(self, name: str) -> str:
        """The same, computed here. LLVM would keep loads in place but put off the arithmetic on
        them, and then hold every table at once. The interpreter runs no assembly."""
        if knobs.runtime.interpret:
            return name
        return self._let(
            f"tl.inline_asm_elementwise(move, registers, [{name}], zero.dtype, False, 1)"
        )

    def _cell(self, address: int) -> str:
        if address in self._names:
            return self._names[address]
        if address not in self._fleeting:
            repeat = self._repeats[address]
            self._repeats[address] += 1
            self._fleeting[address] = self._made_afresh(address, repeat)
        return self._fleeting[address]

    def _made_afresh(self, address: int, repeat: int) -> str:
        if address < 0:
            pointer = self._disguised("shared", f"nought * {repeat}") if repeat else "shared"
            return self._let(
                f"tl.full((lanes,), tl.load({pointer} + {address - SHARED}), zero.dtype)"
            )
        op, (_, left, right, terms) = self._recipes[address]
        zero = self._disguised("zero", f"nought * {repeat}") if repeat else None
        if op == Op.INDICATE:
            index = self._cell(left)
            return self._indicator(self._disguised(index, zero) if zero else index, right)
        return self._sum(left, right, terms, zero)

    def _disguised(self, name: str, nought: str) -> str:
        if (expression := f"{name} + {nought}") not in self._disguises:
            self._disguises[expression] = self._let(expression)
        return self._disguises[expression]

    def _watch(self, name: str, nonzero: str) -> str:
        if self._guarded:
            self.lines.append(f"lost |= is_lost({name}, {nonzero})")
        return name

    def _row(self, op: Op, result: int, left: int, right: int, terms: list[list[int]]) -> None:
        if op == Op.PICK:
            self._names[result] = self._picked(right, [(left + at, by) for at, by in terms])
        elif op == Op.SUM:
            self._names[result] = self._sum(left, right, terms)
        elif op < Op.PICK:
            pairs = [(self._cell(left + i), self._cell(right + j)) for i, j in terms]
            self._names[result] = self._reduced(op, pairs)
            self._states[result] = len(terms)
        elif op in _PAIRWISE:
            operands = self._cell(left), self._cell(right)
            name = self._pinned(self._let(_PAIRWISE[op].format(*operands)))
            self._names[result] = self._watch(name, _NONZERO.get(op, "False").format(*operands))
        elif op == Op.TRUST:
            doubted = "lost & " * self._guarded
            self.lines.append(f"lost = {doubted}~({self._cell(left)} > {self._cell(right)})")
        else:
            self._with_number(op, result, self._cell(left), right)

    def _with_number(self, op: Op, result: int, value: str, number: int) -> None:
        if op == Op.INDICATE:
            self._names[result] = self._indicator(value, number)
        elif op == Op.CLAMP:
            self._names[result] = self._let(f"tl.minimum(tl.maximum({value}, 0), {number - 1})")
            self._states[result] = number
        else:
            log = "tl.log" * (op == Op.TALLY_LOG)
            self.lines.append(f"tally += {log}({value}.to(tl.float64)) * {number}")

    def _indicator(self, index: str, state: int) -> str:
        name = self._let(f"tl.where(({index} == {state}) | ({index} == -1), one, zero)")
        self._exact.add(name)
        return name

    def _sum(self, left: int, right: int, terms: list[list[int]], zero: str | None = None) -> str:
        """A repeat starts from a disguised `zero`, and has been watched already. It must round as
        the first did, or a share of a total could pass 1, so the fused steps are spelt out."""
        total, watched = zero, self._guarded and not zero
        for i, j in terms:
            first, second = self._cell(left + i), self._cell(right + j)
            if total is None:
                total = self._product(first, second)
            elif second == "one":
                total = self._let(f"{total} + {first}")
            else:
                if watched:
                    self._product(first, second)
                total = self._let(f"tl.fma({first}, {second}, {total})")
        if total is None or (len(terms) == 1 and total == first):
            return total or "zero"
        total = self._pinned(total)
        return self._watch(total, "False") if watched and len(terms) > 1 else total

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
            total = self._let(f"tl.maximum({total}, {term})")
        return self._pinned(total)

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
            self._names[cells[0]] = self._pinned(tile)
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
