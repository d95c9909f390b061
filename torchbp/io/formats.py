"""Loading and saving models, in the format that a file's extension names."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from torchbp.collector import no_cycle_collection
from torchbp.errors import FormatError, listed
from torchbp.io.bif import read_bif, write_bif
from torchbp.io.fg import read_fg
from torchbp.io.files import FilePath, extension, writing
from torchbp.io.net import read_net, write_net
from torchbp.io.source import Source, read_source
from torchbp.io.uai import read_uai, write_uai
from torchbp.io.xdsl import read_xdsl, write_xdsl
from torchbp.io.xml_tree import Document
from torchbp.io.xmlbif import read_xmlbif, write_xmlbif
from torchbp.models import BayesianNetwork, MarkovNetwork, Model
from torchbp.models.model import require_network

Handler = TypeVar("Handler")

_XMLBIF_EXTENSIONS = (".xml", ".xmlbif", ".bifxml")
_STARTS_AS_XML = re.compile(r"\s*+<")


def _read_xml(source: Source) -> BayesianNetwork:
    document = Document(source)
    if document.root.tag == "bif":
        return read_xmlbif(document)
    if document.root.tag == "smile":
        return read_xdsl(document)
    cause = f"Expected <BIF> for XMLBIF or <smile> for XDSL, but found <{document.root.tag}>."
    raise document.error(document.root.line, cause)


def _read_bif_or_xml(source: Source) -> BayesianNetwork:
    """Weka's users name XMLBIF files ".bif"."""
    return _read_xml(source) if _STARTS_AS_XML.match(source.text) else read_bif(source)


_READERS: dict[str, Callable[[Source], BayesianNetwork | MarkovNetwork]] = {
    ".bif": _read_bif_or_xml,
    **dict.fromkeys(_XMLBIF_EXTENSIONS, _read_xml),
    ".net": read_net,
    ".xdsl": _read_xml,
    ".uai": read_uai,
    ".fg": read_fg,
}
_WRITERS: dict[str, Callable[[Model], Iterable[str]]] = {
    ".bif": write_bif,
    **dict.fromkeys(_XMLBIF_EXTENSIONS, write_xmlbif),
    ".net": write_net,
    ".xdsl": write_xdsl,
    ".uai": write_uai,
}


def load(path: FilePath) -> BayesianNetwork | MarkovNetwork:
    """Read a model from a BIF, XMLBIF, NET, XDSL, UAI or libDAI file, which may be gzipped."""
    os.stat(path)  # A missing file is reported as missing, whatever its extension.
    with no_cycle_collection():
        return _handler(_READERS, path, "read")(read_source(path))


def save(model: Model, path: FilePath) -> None:
    """Write a model as BIF, XMLBIF, NET, XDSL or UAI, gzipped if `path` ends in ".gz".

    The file is replaced whole or not at all.
    """
    require_network(model, "save(model, path)")
    write = _handler(_WRITERS, path, "written")
    try:
        with writing(path) as stream:
            stream.writelines(piece.encode() for piece in write(model))
    except UnicodeEncodeError as error:
        raise FormatError(f"{path}: UTF-8 cannot hold {error.object.strip()!r}.") from None


def check_writable(path: FilePath) -> None:
    """Refuse an unknown format or a missing folder, before long work is spent on a model."""
    _handler(_WRITERS, path, "written")
    os.stat(os.path.dirname(path) or ".")


def _handler(handlers: Mapping[str, Handler], path: FilePath, verb: str) -> Handler:
    if extension(path) not in handlers:
        raise FormatError(
            f"{path}: The extension tells the format, and models are {verb} as {listed(handlers)}."
        )
    return handlers[extension(path)]
