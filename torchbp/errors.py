"""The errors that torchbp raises, and the phrases that their messages share."""

import re
import sys
import warnings
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from importlib.util import find_spec
from itertools import islice
from numbers import Integral, Real
from typing import Any

# The modules whose frames can lie between a user's call and a warning.
_LIBRARIES = ("torchbp.", "torch.", "contextlib")


class TorchBPError(Exception):
    """The base of every error that torchbp raises on purpose."""


class ModelError(TorchBPError, ValueError):
    """A variable, table or graph is not valid."""


class FormatError(TorchBPError, ValueError):
    """A file cannot be read, or a model cannot be written in the format asked for."""


class EvidenceError(TorchBPError, ValueError):
    """A query does not fit the model: an unknown name or state, or a wrong shape or value."""


class ImpossibleEvidenceError(EvidenceError):
    """The evidence of a single case has probability zero."""


class IntractableError(TorchBPError):
    """Exact inference needs more memory than the limit allows."""


class BackendError(TorchBPError, ValueError):
    """The backend, device, dtype or memory limit is unknown, or cannot serve the call."""


class ConvergenceWarning(UserWarning):
    """An iteration stopped at its limit before it had converged."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line of the user's own code that made the call."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def require_option(name: str, value: object, valid: bool, rule: str) -> None:
    if not valid:
        raise ModelError(f"{name} must be {rule}, not {quoted(value)}.")


def require_at_least(name: str, value: Any, least: int, whole: bool = False) -> None:
    valid = isinstance(value, Integral if whole else Real) and float(value) >= least
    require_option(name, value, valid, f"a {'whole ' * whole}number, at least {least}")


def require_engine_class(engine: object) -> None:
    """For what makes its own engines, on its own copy of the model."""
    if not callable(engine):
        raise ModelError(
            f"engine= takes a class, such as tb.LoopyBP, not a {type(engine).__name__} object. "
            "Give the engine's options as further keywords."
        )


def require_extra(module: str, feature: str, extra: str | None = None) -> None:
    """Raise unless `module` is installed. Its extra has the same name, unless `extra` is given."""
    if find_spec(module) is None:
        advice = f'In the clone of torchbp, install the extra: pip install ".[{extra or module}]"'
        raise ModuleNotFoundError(f"{feature} needs {module}. {advice}", name=module)


def listed(items: Collection[object], most: int = 12) -> str:
    """Join items as prose, "a, b and c", and count those past the first `most`."""
    words = [str(item) for item in islice(items, most)]
    if len(items) > most:
        words.append(f"{len(items) - most:,} more")
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def suggestion(name: object, known: Iterable[object]) -> str:
    """A sentence, led by a space, that offers the nearest known name; empty if none is near."""
    typed = str(name).strip().casefold()
    by_folded = {str(candidate).casefold(): candidate for candidate in known}
    # Two letters in common make a short name resemble many long ones, as "id" does "grind".
    as_long = [text for text in by_folded if 2 / 3 <= len(text) / max(len(typed), 1) <= 3 / 2]
    # One slip in three letters leaves two thirds.
    nearest = get_close_matches(typed, as_long, n=1, cutoff=0.7 if len(typed) > 3 else 0.6)
    nearest = nearest or [text for text in by_folded if _is_other_form(typed, text)]
    return f" Did you mean {quoted(by_folded[nearest[0]])}?" if nearest else ""


def _is_other_form(first: str, second: str) -> bool:
    """Whether one is the other reversed, or the start of one of the other's words."""
    short, long = sorted([first, second], key=len)
    if len(short) < 3:
        return short == long[::-1]
    return any(word.startswith(short) for word in [long, *re.split(r"[\W_]", long)])


def quoted(value: object) -> str:
    """Text in double quotes, and anything else as Python prints it."""
    return f'"{value}"' if isinstance(value, str) else str(value)
