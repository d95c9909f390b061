"""The bar chart of one variable's posterior, as a node of a network."""

from collections.abc import Sequence
from dataclasses import dataclass

from torchbp.errors import EvidenceError
from torchbp.plot.canvas import LINE_HEIGHT, PADDING, Canvas, text_width
from torchbp.plot.layout import Point
from torchbp.plot.picture import BLUE, ORANGE, PALE_BLUE, PALE_ORANGE, RULE, shortened

_MOST_BARS = 8
_BAR_LENGTH = 34.0
_TITLE_HEIGHT = 16.0
_WIDEST_PERCENT = ">99%"


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    bars: list[tuple[str, float]]
    observed: bool

    @property
    def size(self) -> Point:
        labels = max(text_width(label) for label, _ in self.bars)
        row = labels + _BAR_LENGTH + text_width(_WIDEST_PERCENT) + 2 * PADDING
        width = max(row, text_width(self.title, "bold")) + 2 * PADDING
        return width, _TITLE_HEIGHT + LINE_HEIGHT * len(self.bars) + PADDING

    def draw(self, canvas: Canvas, corner: Point) -> None:
        (left, top), (width, height) = corner, self.size
        colour, track = (ORANGE, PALE_ORANGE) if self.observed else (BLUE, PALE_BLUE)
        # The heavier outline marks evidence in a print without colour too.
        style = (PALE_ORANGE, ORANGE, 2.0) if self.observed else ("white", RULE, 0.8)
        canvas.box(corner, (width, height), *style)
        canvas.text(left + width / 2, top + 9, self.title, ha="center", weight="bold")
        start = left + width - 2 * PADDING - text_width(_WIDEST_PERCENT) - _BAR_LENGTH
        for row, (label, p) in enumerate(self.bars):
            middle = top + _TITLE_HEIGHT + LINE_HEIGHT * (row + 0.5) + 1
            canvas.text(left + PADDING, middle, label)
            canvas.bar((start, middle - 4), (_BAR_LENGTH, 8), track)
            canvas.bar((start, middle - 4), (_BAR_LENGTH * p, 8), colour)
            canvas.text(left + width - PADDING, middle, _percent(p), ha="right")


def chart_of(name: str, states: Sequence[str], marginal: list[float], given: bool) -> Chart:
    if not abs(sum(marginal) - 1) < 1e-3:
        raise EvidenceError(f"The posterior of {name} does not sum to 1. Leave out log=True.")
    bars = [(shortened(state), p) for state, p in zip(states, marginal, strict=True)]
    if len(bars) > _MOST_BARS:
        likeliest = sorted(range(len(bars)), key=lambda state: -marginal[state])
        shown, rest = likeliest[: _MOST_BARS - 1], likeliest[_MOST_BARS - 1 :]
        others = f"{len(rest):,} others", sum(marginal[state] for state in rest)
        bars = [*(bars[state] for state in sorted(shown)), others]
    # A null of any kind, such as NaN, leaves a variable uncertain.
    return Chart(shortened(name), bars, given and sum(p > 0 for p in marginal) == 1)


def _percent(p: float) -> str:
    """Only a certainty shows as 0% or 100%."""
    if p <= 0 or p >= 1:
        return f"{p:.0%}"
    return "<1%" if p < 0.01 else ">99%" if p > 0.99 else f"{p:.0%}"
