"""What only a real card can show: its kernels, streams, graphs and pinned memory."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import device_checks as checks
import numpy as np
import pytest
import torch
from device_checks import CASES, ENGINES, chain, check, check_marginals, moved
from oracles import assert_close, enumerate_posterior, holmes, random_indices

import torchbp as tb
from torchbp.backends.einsum import replay
from torchbp.inference.transfer import to_device

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA card"),
]
PLACES = list(product(["cpu", "cuda"], repeat=2))
# Keeps a stream busy for some tens of milliseconds.
LONG_DELAY = 10**8


@pytest.fixture(params=["einsum", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture
def replays(monkeypatch):
    """The graphs replayed so far. Threads left by earlier tests do not stop a recording."""
    seen, run = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(replay, "_may_record", lambda: True)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: seen.append(id(g)) or run(g))
    return seen


@pytest.mark.parametrize("places", PLACES)
@pytest.mark.parametrize("engine_type", ENGINES)
def test_every_query_and_gradient(engine_type, places, backend):
    checks.check_every_query(engine_type, *places, backend=backend)
    checks.check_gradients(engine_type, *places, backend=backend)


@pytest.mark.parametrize("places", PLACES)
def test_layers_and_fit(places, backend):
    checks.check_layer(*places, backend=backend)
    checks.check_fit(*places, backend=backend)


def test_evidence_in_every_form_and_place(backend):
    checks.check_forms_of_evidence(backend=backend)


@pytest.mark.parametrize("engine_type", [tb.CliqueTreeBP, tb.LoopyBP])
def test_underflow_is_mended(engine_type, backend):
    checks.check_underflow(engine_type, backend=backend)


@pytest.mark.parametrize("cases", [1000, 2**16])
def test_an_observed_state_has_a_probability_of_exactly_one(cases, backend):
    net = chain(8, states=3)
    indices = torch.randint(1, 3, (cases, 8), generator=torch.Generator().manual_seed(0))
    found = tb.CliqueTreeBP(net, device="cuda", backend=backend).marginals(indices).flat
    assert torch.equal(found.cpu(), torch.eye(3)[indices].flatten(1))


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_slices_and_cuts(place):
    checks.check_slices(place, backend="einsum")


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize("engine_type", [tb.CliqueTreeBP, tb.LoopyBP])
def test_replays_see_new_evidence_and_edited_tables(engine_type, place, replays):
    checks.check_repeated_calls(engine_type, place, backend="einsum")
    assert replays


def test_replays_choose_and_draw_afresh(replays):
    checks.check_repeated_choices(backend="einsum")
    assert replays


def test_graphs_take_bounded_memory(replays):
    engine = tb.CliqueTreeBP(chain(8), device="cuda", backend="einsum")
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for cases in range(20_000, 20_100):
        for _ in range(4):
            engine.marginals(torch.ones(cases, 8, dtype=torch.int8, device="cuda"))
    torch.cuda.empty_cache()
    assert len(replays) == 100
    assert torch.cuda.memory_reserved() - before < 2**31


def test_a_query_follows_earlier_work_on_its_stream(backend, replays):
    engine = tb.CliqueTreeBP(holmes(), device="cuda", backend=backend)
    for call in range(6):
        cases = CASES.roll(call, 0)
        source, indices = cases.cuda(), torch.zeros_like(CASES, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(LONG_DELAY)
            check_marginals(engine.marginals(indices.copy_(source)), holmes(), cases)


@pytest.mark.parametrize("engine_type", [tb.CliqueTreeBP, tb.LoopyBP])
def test_threads_share_an_engine_on_their_own_streams(engine_type, backend):
    net = chain(6)
    engine = engine_type(net, device="cuda", backend=backend)

    def work(seed):
        indices = random_indices(np.random.default_rng(seed), net, 64)
        with torch.cuda.stream(torch.cuda.Stream()):
            check_marginals(engine.marginals(indices), net, indices)

    for _ in range(5):
        work(0)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(200)))


def test_a_host_buffer_may_be_refilled_while_its_copy_is_in_flight():
    buffer, copies = torch.empty(1000).pin_memory(), []
    torch.cuda._sleep(LONG_DELAY)
    for value in range(5):
        copies.append(to_device(buffer.fill_(value), checks.CUDA))
    check(torch.stack(copies), torch.arange(5)[:, None].expand(5, 1000))


def test_millions_of_labels_stream_to_the_card(backend):
    import pandas as pd

    codes = np.random.default_rng(0).integers(-1, 2, 5_000_000)
    column = pd.Categorical.from_codes(codes, ["no", "yes"])
    frame = pd.DataFrame({"rain": column, "sprinkler": column})
    found = tb.CliqueTreeBP(holmes(), device="cuda", backend=backend).log_evidence(frame)
    check(found, np.log([0.8 * 0.9, 0.2 * 0.1, 1])[codes])


def test_a_nearly_full_card_still_answers(backend):
    net = chain(8, states=4)
    indices = random_indices(np.random.default_rng(0), net, 8)
    engine, many = tb.CliqueTreeBP(net, device="cuda", backend=backend), indices.repeat(2**20, 1)
    torch.cuda.empty_cache()
    ballast = torch.empty(max(torch.cuda.mem_get_info()[0] - 2**31, 0), dtype=torch.int8, device=0)
    found = engine.marginals(many).flat
    del ballast
    check(found[-8:], enumerate_posterior(net, indices)[0].exp())


def test_float32_products_are_not_rounded_to_tf32(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    field, random = tb.MarkovNetwork(dict.fromkeys("abc", 16)), np.random.default_rng(0)
    field.add_factors([["a", "b"], ["b", "c"], ["a", "c"]], random.random((3, 16, 16)))
    indices = random_indices(random, field, 2048)
    engine = tb.CliqueTreeBP(field, device="cuda", backend="einsum")
    check_marginals(engine.marginals(indices), field, indices)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second card")
def test_an_engine_stays_on_its_own_card(backend, replays):
    logs, _ = enumerate_posterior(holmes(), CASES)
    with torch.cuda.device(1):
        engine = tb.CliqueTreeBP(moved(holmes(), "cuda:0"), device="cuda", backend=backend)
    for place in ["cpu", "cuda:0", "cuda:1"] * 2:
        found = engine.marginals(CASES.to(place)).flat
        assert (found.device.index, torch.cuda.current_device()) == (1, 0)
        assert_close(found, logs.exp(), 1e-5)
