"""UAI evidence: one case as `n variable state ...`, or a count of cases and then each case."""

from itertools import accumulate

import numpy as np

from torchbp.errors import FormatError
from torchbp.io.cases import Cases
from torchbp.io.source import Source
from torchbp.io.tokens import Tokens
from torchbp.models import Model
from torchbp.models.labels import UNOBSERVED
from torchbp.models.orders import state_counts


def read_evid(source: Source, model: Model) -> Cases:
    tokens = Tokens(source)
    count = tokens.integer("the number of cases") if _counts_cases(source) else 1
    sizes = state_counts(model)
    cases = [_case(tokens, sizes) for _ in range(count)]
    tokens.finish()
    variables = sorted({variable for case in cases for variable in case})

    def columns(start: int, stop: int) -> np.ndarray:
        rows = [[case.get(v, UNOBSERVED) for v in variables] for case in cases[start:stop]]
        return np.array(rows, np.int32).reshape(stop - start, len(variables))

    return Cases(count, variables, columns, {})


def _case(tokens: Tokens, sizes: list[int]) -> dict[int, int]:
    case: dict[int, int] = {}
    for _ in range(tokens.integer("the number of observed variables")):
        variable = tokens.integer("a variable", below=len(sizes))
        state = tokens.integer(f"a state of variable {variable}", below=sizes[variable])
        if case.setdefault(variable, state) != state:
            raise tokens.source.error(tokens.start, f"Variable {variable} is given two states.")
    return case


def _counts_cases(source: Source) -> bool:
    """Whether the first number counts cases, rather than the observations of a single case."""
    tokens = Tokens(source)
    lines = [
        [tokens.integer("a whole number") for _ in words]
        for line in source.text.splitlines()
        if (words := line.split())
    ]
    if sum(map(len, lines)) < 2:
        return False
    if len(lines[0]) == 1 and all(len(line) == 1 + 2 * line[0] for line in lines[1:]):
        return True
    numbers = [number for line in lines for number in line]
    if not _fits_many_cases(numbers):
        return False
    if len(numbers) != 1 + 2 * numbers[0]:
        return True
    # The counts fit both layouts, but a single case does not break a line inside a pair.
    if all(line_end % 2 for line_end in accumulate(map(len, lines))):
        return False
    raise FormatError(
        f"{source.path}: The numbers can be one case of {numbers[0]} observations, or {numbers[0]} "
        "cases. Put each case on one line, and any count of cases on a line of its own."
    )


def _fits_many_cases(numbers: list[int]) -> bool:
    cases, position = 0, 1
    while position < len(numbers):
        cases, position = cases + 1, position + 1 + 2 * numbers[position]
    return (cases, position) == (numbers[0], len(numbers))
