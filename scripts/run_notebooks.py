"""Execute notebooks and store their outputs in place: by default, all those in `notebooks/`."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parents[1] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


@contextmanager
def kernel() -> Iterator[NotebookClient]:
    """One process for many notebooks, so that torch and the compiled kernels load once."""
    # With no folder of installed kernels to search, the only kernel is this interpreter.
    kernels = KernelSpecManager(kernel_dirs=[])
    manager = AsyncKernelManager(kernel_spec_manager=kernels, transport_encryption="auto")
    client = NotebookClient(
        nbformat.v4.new_notebook(), manager, record_timing=False, coalesce_streams=True
    )
    with client.setup_kernel(cwd=FOLDER, cleanup_kc=True):
        yield client


def executed(path: Path, client: NotebookClient) -> nbformat.NotebookNode:
    """The notebook with new outputs, from a run that starts with an empty namespace."""
    reset = nbformat.v4.new_code_cell("get_ipython().reset(new_session=True)")
    client.nb = nbformat.v4.new_notebook(cells=[reset])
    client.execute_cell(reset, 0, store_history=False)
    client.nb = nbformat.read(path, as_version=4)
    for index, cell in enumerate(client.nb.cells):
        client.execute_cell(cell, index)
    return client.nb


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=NOTEBOOKS, metavar="NOTEBOOK")
    paths = parser.parse_args().paths
    with kernel() as client:
        for path in paths:
            print(path.name, flush=True)
            nbformat.write(executed(path, client), path)
