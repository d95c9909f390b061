"""What BIF and NET share: statements in braces, each matched by one regular expression.

Repetition in their patterns is possessive throughout, which keeps time linear on any input.
"""

import re


def statement_pattern(text: str) -> re.Pattern[str]:
    """A pattern that skips the space and semicolons before it, with keywords in any case."""
    return re.compile(rf"[\s;]*+(?P<start>)(?:{text})", re.IGNORECASE | re.DOTALL)


def start_of(statement: re.Match[str]) -> int:
    """The offset of a statement, after what its pattern skipped."""
    return statement.start("start")


CLOSE = statement_pattern(r"\}")
