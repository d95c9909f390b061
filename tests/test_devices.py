"""The way through a card, with none at hand: on fake tensors, and on a simulated card."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import product

import device_checks as checks
import numpy as np
import pytest
import torch
from device_checks import CASES, CUDA, ENGINES, chain, check, check_marginals, moved
from oracles import enumerate_posterior, holmes
from simulated_card import Card

import torchbp as tb
from torchbp.backends.base import Arithmetic, Inputs, Precision, Request, Sweeping
from torchbp.backends.einsum import replay
from torchbp.backends.einsum.executable import EinsumExecutable
from torchbp.backends.einsum.passing import EinsumPassing
from torchbp.inference import slicing
from torchbp.inference.machine import Options
from torchbp.inference.precision import empty_outputs

PLACES = list(product(["cpu", "cuda"], repeat=2))


@pytest.fixture
def card(monkeypatch):
    # Earlier tests may have left threads, or graphs, behind.
    strangers = set(threading.enumerate()) - {threading.main_thread()}
    everyone = threading.enumerate
    monkeypatch.setattr(threading, "enumerate", lambda: list(set(everyone()) - strangers))
    monkeypatch.setattr(replay, "_recorded", weakref.WeakSet())
    monkeypatch.setattr(replay, "_side_stream", lambda device: torch.cuda.Stream())
    with Card().installed() as card:
        yield card


def test_the_simulated_card_is_as_strict_as_a_real_one(card):
    on_host = torch.ones(2)
    on_card = on_host.cuda()
    assert (on_card[1:] * 2).device == CUDA
    with pytest.raises(RuntimeError, match="both cuda:0 and the cpu"):
        on_card + on_host
    with pytest.raises(RuntimeError, match="both cuda:0 and the cpu"):
        on_host[on_card.long()]
    with pytest.raises(TypeError, match="numpy"):
        np.asarray(on_card)
    with pytest.raises(RuntimeError, match="no certain order"), card.stream(torch.cuda.Stream()):
        on_card.fill_(1)
    with pytest.raises(RuntimeError, match="cannot wait"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        on_card.sum().item()
    card.count_afresh()
    assert (bool(on_card[0]), on_card[[0]].tolist(), len(on_card.new_tensor([1]))) == (True, [1], 1)
    assert (card.waits, len(card.uploads)) == (4, 2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a card")
@pytest.mark.parametrize("make", [tb.CliqueTreeBP, tb.LoopyBP, tb.nn.BeliefLayer])
def test_asking_for_a_missing_card_is_a_clear_error(make):
    with pytest.raises(tb.BackendError, match=r'"cuda" cannot be used: .*no CUDA.*device="cpu"'):
        make(holmes(), device="cuda")


@pytest.mark.parametrize("arithmetic", Arithmetic)
def test_a_backend_keeps_fake_tensors_on_their_device(arithmetic, monkeypatch):
    """Fake tensors hold no values, so this also shows that no step waits for one."""
    from torch._subclasses import FakeTensorMode

    plans, passings = [], []
    for kind, seen in (EinsumExecutable, plans), (EinsumPassing, passings):

        def spy(self, inputs, *rest, run=kind.run, seen=seen):
            seen.append((self, inputs))
            return run(self, inputs, *rest)

        monkeypatch.setattr(kind, "run", spy)
    engine, given = tb.CliqueTreeBP(chain(2), backend="einsum"), {"v0": [1.0, 2.0]}
    engine.marginals({"v1": ["1"] * 3}, likelihoods=given)
    engine.sample(3, {"v1": "1"})
    engine.calibrate({"v1": ["1"] * 3}, likelihoods=given)
    monkeypatch.undo()

    # A CPU build of torch cannot index a fake CUDA tensor, and treats any other device alike.
    device = torch.device("meta")
    monkeypatch.setattr(torch, "autocast", lambda device, enabled: nullcontext())
    request = Request(Precision(arithmetic, torch.float64), False, True, False)

    def fake(inputs):
        return Inputs(*[torch.empty(t.shape, dtype=t.dtype, device=device) for t in inputs])

    for executable, inputs in plans:
        with FakeTensorMode(allow_non_fake_inputs=True):
            shared, per_case, indices = fake(inputs)
            results = executable.answer(request, shared, indices, per_case)
        assert {result.device for result in results} == {device}
    for executable, inputs in passings:
        with FakeTensorMode(allow_non_fake_inputs=True):
            columns = executable.passing.marginal_columns
            outputs = empty_outputs(3, columns, torch.float64, device, sweeps=True)
            sweeping = Sweeping(1, 0.5, 0, resumable=True)
            assert (
                executable.run(fake(inputs), None, outputs, request, sweeping, 0).device == device
            )
    assert (len(plans), len(passings)) == (2, 1)
    with FakeTensorMode(), pytest.raises(RuntimeError, match=r"two (different )?devices"):
        torch.ones(2, device=device) + torch.ones(2)


@pytest.mark.parametrize(("engine_type", "places"), list(zip(ENGINES, PLACES, strict=True)))
def test_every_query_runs_on_the_card(card, engine_type, places):
    checks.check_every_query(engine_type, *places)


@pytest.mark.parametrize(
    ("engine_type", "places"), [(tb.CliqueTreeBP, PLACES[1]), (tb.LoopyBP, PLACES[2])]
)
def test_gradients_return_to_their_sources(card, engine_type, places):
    checks.check_gradients(engine_type, *places)


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_layers_and_fit(card, place):
    checks.check_layer(place, place)
    checks.check_fit(place, place)


def test_evidence_in_every_form_and_place(card):
    checks.check_forms_of_evidence()


@pytest.mark.parametrize("engine_type", [tb.CliqueTreeBP, tb.LoopyBP])
def test_underflow_is_mended_on_the_card(card, engine_type):
    checks.check_underflow(engine_type)


def test_structured_factors_follow_the_other_tables(card):
    def network(device):
        net = tb.BayesianNetwork()
        net.add("a", 2, torch.tensor([0.3, 0.7]).to(device))
        net.add_noisy_or("b", ["a"], torch.tensor([0.8]).to(device), leak=0.1)
        net.add_parity("c", ["a", "b"])
        return net

    differ = 0.3 * 0.1 + 0.7 * 0.2 * 0.9
    check(tb.CliqueTreeBP(network("cuda")).marginals()["c"], [1 - differ, differ])
    check(tb.LoopyBP(network("cuda")).mpe({"c": "1"}).indices, [1, 0, 1])


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_slices_and_cuts_run_on_the_card(card, place, monkeypatch):
    merge, merged = slicing._merged, []
    monkeypatch.setattr(slicing, "_merged", lambda *given: merged.append(1) or merge(*given))
    checks.check_slices(place)
    assert merged


QUERIES = {
    "marginals": lambda engine, indices, soft: engine.marginals(indices, likelihoods=soft),
    "mpe": lambda engine, indices, soft: engine.mpe(indices),
    "sample": lambda engine, indices, soft: engine.sample(2, indices),
    "calibrate": lambda engine, indices, soft: engine.calibrate(indices),
}


@pytest.mark.parametrize(
    ("query", "place"), [*zip(QUERIES, ["cuda", "cpu"] * 2, strict=True), ("marginals", "cpu")]
)
def test_round_trips_do_not_grow_with_the_steps(card, query, place):
    def traffic(length):
        engine = tb.CliqueTreeBP(moved(chain(length, 3), place), device="cuda")
        indices = torch.tensor([[-1] * length, [1] * length]).to(place)
        soft = {name: torch.ones(2, 3).to(place) for name in engine.model.variables}
        counts = []
        for _ in "first", "second":
            card.count_afresh()
            QUERIES[query](engine, indices, soft)
            counts += [card.waits, len(card.uploads)]
        return counts, card.launches

    (short, few), (long, many) = traffic(3), traffic(7)
    assert short == long
    assert many > 1.5 * few


def test_a_repeated_call_on_the_card_copies_nothing(card):
    engine, indices = tb.CliqueTreeBP(holmes(), device="cuda"), CASES[:3].cuda()
    engine.marginals(indices)
    card.count_afresh()
    engine.marginals(indices)
    assert (card.uploads, card.waits, card.memory_questions) == ([], 1, 0)


def test_a_frame_streams_through_pinned_memory(card, monkeypatch):
    import pandas as pd

    monkeypatch.setattr("torchbp.inference.transfer._PIECE_CELLS", 16)
    net, frame = holmes(), pd.DataFrame({"holmes": ["wet", "dry", None] * 20})
    soft = torch.rand(60, 2, generator=torch.Generator().manual_seed(0))
    engine = tb.CliqueTreeBP(net, device="cuda")
    engine.marginals(frame, likelihoods={"rain": soft})
    card.count_afresh()
    posterior = engine.marginals(frame, likelihoods={"rain": soft})
    assert card.uploads == [(size, True) for size in [16] * 3 + [12] + [64] * 7 + [32]]
    indices = torch.full((60, 4), -1)
    indices[:, 2] = torch.tensor([1, 0, -1]).repeat(20)
    check_marginals(posterior, net, indices, log_likelihoods={"rain": soft.log()})


def test_chunks_follow_free_memory(card):
    options = Options(CUDA, torch.float32, card.total_bytes // 2)
    assert options.chunks(3_000_000, 142)[0] == 3_000_000
    card.free_bytes = 2**31
    length, room = options.chunks(3_000_000, 142)
    results = 3_000_000 * 142 * 4
    assert 10_000 < length < 3_000_000
    assert results + 16 * 142 * length + room < card.free_bytes


@pytest.mark.parametrize("engine_type", [tb.CliqueTreeBP, tb.LoopyBP])
def test_a_nearly_full_card_still_answers(card, engine_type, monkeypatch):
    monkeypatch.setattr("torchbp.inference.machine._BYTES_WORTH_ASKING", 0)
    engine, indices = engine_type(chain(2), device="cuda"), torch.tensor([[0, -1], [-1, 1]] * 3)
    launches = []
    for card.free_bytes in 2**36, 4000:
        card.count_afresh()
        check_marginals(engine.marginals(indices), engine.model, indices)
        launches.append(card.launches)
    assert launches[1] > 1.5 * launches[0]


def test_work_goes_to_the_current_stream(card):
    engine = tb.CliqueTreeBP(moved(holmes(), "cuda"))
    for stream in torch.cuda.Stream(), torch.cuda.Stream():
        card.count_afresh()
        with torch.cuda.stream(stream):
            check_marginals(engine.marginals(CASES), holmes(), CASES)
        assert card.streams == {stream}


@pytest.mark.parametrize(
    ("engine_type", "place"),
    [(tb.CliqueTreeBP, "cpu"), (tb.CliqueTreeBP, "cuda"), (tb.LoopyBP, "cpu")],
)
def test_replays_see_new_evidence_and_edited_tables(card, engine_type, place):
    checks.check_repeated_calls(engine_type, place)
    assert card.replays >= 3


def test_a_replay_takes_few_launches(card):
    engine, indices = tb.CliqueTreeBP(holmes(), device="cuda"), CASES[:3].cuda()
    launches = []
    for _ in range(5):
        card.count_afresh()
        engine.marginals(indices)
        launches.append(card.launches)
    assert launches[-1] < 20 < 100 < launches[1]


def test_replays_choose_and_draw_afresh(card):
    checks.check_repeated_choices()
    assert (card.recordings, card.replays) == (2, 4)


def test_a_matrix_product_is_replayed_only_without_cublas(card, monkeypatch):
    field, random = tb.MarkovNetwork(dict.fromkeys("abc", 4)), np.random.default_rng(0)
    field.add_factors([["a", "b"], ["b", "c"], ["a", "c"]], random.random((3, 4, 4)))
    indices = torch.tensor([[0, -1, -1], [-1, 1, 2]])
    for most, recordings in (8, 0), (2**22, 1):
        for module in "contraction", "interpreter":
            monkeypatch.setattr(f"torchbp.backends.einsum.{module}.MOST_TERMS_WITHOUT_CUBLAS", most)
        engine = tb.CliqueTreeBP(field, device="cuda")
        for _ in range(4):
            check(engine.log_evidence(indices), enumerate_posterior(field, indices)[1])
        assert card.recordings == recordings


def test_calls_with_gradients_are_not_replayed(card):
    layer = tb.nn.BeliefLayer(chain(2), device="cuda")
    for _ in range(5):
        assert layer.log_prob({"v1": "1"}).requires_grad
    assert not card.recordings


def doubled(replays, length=2, working_bytes=0, value=1.0):
    given = torch.full((length,), value, device="cuda")
    (result,) = replays.run("key", lambda x: (x + x,), [given], lambda: working_bytes, 2**30)
    return result


def warmed(**keywords):
    replays = replay.Replays()
    for _ in range(4):
        doubled(replays, **keywords)
    return replays


def test_large_work_and_shapes_that_do_not_repeat_are_not_recorded(card):
    replays = warmed(working_bytes=2**28)
    for length in range(3, 20):
        doubled(replays, length)
    assert not card.recordings


def test_graphs_take_bounded_memory_and_go_with_their_plan(card):
    def live():
        return sum(shape.graph is not None for shape in replay._recorded)

    owners = [warmed(working_bytes=100 * 2**20) for _ in range(8)]
    assert (card.recordings, live()) == (8, 5)
    card.count_afresh()
    for owner in owners:
        check(doubled(owner, value=3.0), [6, 6])
    assert (card.recordings, card.replays) == (8, 5)
    gc.disable()
    try:
        del owners, owner
        assert live() == 0
    finally:
        gc.enable()


def test_streams_take_turns_at_a_graph(card):
    replays, results = warmed(), []
    streams = [torch.cuda.Stream() for _ in range(3)]
    for value, stream in enumerate(streams):
        with torch.cuda.stream(stream):
            results.append(doubled(replays, value=float(value)))
    for value, stream in enumerate(streams):
        with torch.cuda.stream(stream):
            check(results[value], [2 * value] * 2)


def test_threads_share_a_graph_and_record_none(card):
    recorded, fresh = warmed(), replay.Replays()

    def work(value):
        with card.in_this_thread(), torch.cuda.stream(torch.cuda.Stream()):
            return [doubled(each, value=value).tolist() for each in [recorded, fresh] * 10]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, [1.0, 2.0, 3.0])) == [[[v, v]] * 20 for v in (2, 4, 6)]
        doubled(fresh)
        assert (card.recordings, card.replays) == (1, 31)
    doubled(fresh)
    assert card.recordings == 2


def test_work_joins_a_recording_that_is_under_way(card):
    replays, graph = warmed(), torch.cuda.CUDAGraph()
    card.count_afresh()
    with torch.cuda.graph(graph):
        result = doubled(replays, value=4.0)
    assert not card.replays
    graph.replay()
    check(result, [8, 8])
