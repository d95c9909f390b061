"""The errors that torchbp raises, and the phrases that their messages share."""

import sys
import warnings
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from importlib.util import find_spec
from itertools import islice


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


def warn_unconverged(message: str) -> None:
    """Warn at the line of the user's own code that made the call."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torchbp.", "torch.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ConvergenceWarning, stacklevel=level)


def require_extra(module: str, feature: str, extra: str | None = None) -> None:
    """Raise unless `module` is installed. Its extra has the same name, unless `extra` is given."""
    if find_spec(module) is None:
        command = f'pip install "torchbp[{extra or module}]"'
        raise ModuleNotFoundError(
            f"{feature} needs {module}. Install the extra: {command}", name=module
        )


def listed(items: Collection[object], most: int = 12) -> str:
    """Join items as prose, "a, b and c", and count those past the first `most`."""
    words = [str(item) for item in islice(items, most)]
    if len(items) > most:
        words.append(f"{len(items) - most:,} more")
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def suggestion(name: object, known: Iterable[object]) -> str:
    """A sentence, led by a space, that offers the nearest known name; empty if none is near."""
    by_folded = {str(candidate).casefold(): candidate for candidate in known}
    nearest = get_close_matches(str(name).strip().casefold(), by_folded, n=1, cutoff=0.5)
    return f" Did you mean {quoted(by_folded[nearest[0]])}?" if nearest else ""


def quoted(value: object) -> str:
    """Text in double quotes, and anything else as Python prints it."""
    return f'"{value}"' if isinstance(value, str) else str(value)
