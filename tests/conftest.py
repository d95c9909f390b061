import gc
import os
from pathlib import Path

# Idle torch threads would otherwise spin, and starve the other test workers.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_CARD = torch.cuda.is_available()
# Triton reads this when it is imported, so one process either imitates a card or uses one.
os.environ["TRITON_INTERPRET"] = "0" if HAS_CARD else "1"

import imitation  # noqa: E402

# Compiled kernels leave millions of objects, which each search for cycles would walk again.
gc.set_threshold(100_000, 20, 20)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the reference data is not in ../shared/data")
    return folder


def on_card(backend):
    return pytest.param(f"{backend} on cuda", id=f"{backend}-cuda", marks=pytest.mark.cuda)


def _backend(request):
    name, _, device = request.param.partition(" on ")
    if name == "triton":
        pytest.importorskip("triton")
    with pytest.MonkeyPatch.context() as patch:
        if device:
            imitation.move_engines(patch, name, device)
        elif name == "triton":
            imitation.interpret(patch)
            if hasattr(request.function, "hypothesis") and not request.config.option.interpret_all:
                imitation.thin_examples(patch, request.function.hypothesis)
        yield name


FUSED = ["numba", pytest.param("triton", marks=pytest.mark.interpreted), on_card("triton")]
backend = pytest.fixture(_backend, params=["einsum", on_card("einsum"), *FUSED], name="backend")
fused = pytest.fixture(_backend, params=FUSED, name="fused")


def pytest_addoption(parser):
    parser.addoption(
        "--interpret-all",
        action="store_true",
        help="give Triton's interpreter every shared test whole, which takes hours",
    )


def pytest_collection_modifyitems(config, items):
    interpreted = [item for item in items if item.get_closest_marker("interpreted")]
    kept = interpreted if config.option.interpret_all else imitation.affordable(interpreted)
    left_out = set(interpreted) - set([] if HAS_CARD else kept)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    for item in items:
        if item.get_closest_marker("cuda") and not HAS_CARD:
            item.add_marker(pytest.mark.skip(reason="there is no CUDA card"))


@pytest.fixture(scope="session", params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param
