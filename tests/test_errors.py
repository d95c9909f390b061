"""The phrases that error messages share."""

import pytest

from torchbp.errors import suggestion

NAMES = ["grind", "wind", "rain", "BP", "CVP", "temperature", "shot_time", "x", "HYPOVOLEMIA"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("rian", "rain"),
        ("ran", "rain"),
        (" Grinds", "grind"),
        ("hypovolaemia", "HYPOVOLEMIA"),
        ("shot time", "shot_time"),
        ("PB", "BP"),
        ("BPP", "BP"),
        ("CPV", "CVP"),
        ("X", "x"),
        ("temp", "temperature"),
        ("time", "shot_time"),
        ("rain_yesterday", "rain"),
    ],
)
def test_a_typo_or_a_short_form_gets_a_suggestion(typed, meant):
    assert suggestion(typed, NAMES) == f' Did you mean "{meant}"?'


@pytest.mark.parametrize("typed", ["id", "index", "row", "date", "weight", "y", ""])
def test_an_unrelated_name_gets_none(typed):
    assert suggestion(typed, NAMES) == ""
