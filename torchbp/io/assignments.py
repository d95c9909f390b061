"""Evidence written as VAR=STATE."""

from collections.abc import Iterable

from torchbp.errors import EvidenceError, quoted
from torchbp.models import Model
from torchbp.models.labels import names_a_state, state_index


def read_assignments(texts: Iterable[str], model: Model) -> dict[str, int]:
    """The state index of each variable in texts such as "BP=LOW"."""
    indices: dict[str, int] = {}
    for text in texts:
        name, label = _split(text, model)
        index = state_index(name, model.states[name], label)
        if indices.setdefault(name, index) != index:
            raise EvidenceError(f"{name} is given two different states.")
    return indices


def _split(text: str, model: Model) -> tuple[str, str]:
    """A variable and a label. Either may hold "=", so the model decides where one ends."""
    splits = [(text[:i], text[i + 1 :]) for i, letter in enumerate(text) if letter == "="]
    if not splits:
        raise EvidenceError(f"Evidence is written VAR=STATE, which {quoted(text)} is not.")
    known = [(name, label) for name, label in splits if name in model.states]
    valid = [(name, label) for name, label in known if names_a_state(model.states[name], label)]
    if len(valid) > 1:
        raise EvidenceError(f"{quoted(text)} can be about {valid[0][0]} or about {valid[1][0]}.")
    name, label = (valid or known or splits)[0]
    return model.variables[model.position(name)], label
