"""Cluster graphs, their validity, and the laws of calibration."""

import math
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import (
    assert_close,
    enumerate_joint,
    grid,
    holmes,
    log_joint,
    models,
    random_indices,
    random_markov,
    randoms,
)

import torchbp as tb

DOUBLE = {"dtype": torch.float64}


def summed_to(belief, scope, kept):
    return torch.einsum(belief, list(range(len(scope))), [scope.index(name) for name in kept])


def spread_over(model, table, scope):
    order = sorted(scope, key=model.position)
    shape = [len(model.states[name]) if name in scope else 1 for name in model.variables]
    return summed_to(table, scope, order).reshape(shape)


def rebuilt(graph):
    """The constructor checks what the builders take for granted."""
    return tb.ClusterGraph(graph.clusters, graph.sepsets, graph.assignment)


@given(models(), st.sampled_from([1, 4, 12, math.inf]))
def test_built_graphs_are_valid_and_respect_their_bound(model, bound):
    rebuilt(tb.ClusterGraph.bethe(model)).validate(model)
    graph = rebuilt(tb.ClusterGraph.join(model, bound))
    graph.validate(model)
    largest = max([*[table.numel() for table in model.tables.values()], 3, bound])
    assert all(
        math.prod(len(model.states[v]) for v in scope) <= largest for scope in graph.clusters
    )


@given(models(), randoms)
def test_any_order_gives_a_clique_tree_whose_sepsets_separate(model, random):
    tree = rebuilt(tb.ClusterGraph.clique_tree(model, random.permutation(model.variables).tolist()))
    tree.validate(model)
    assert len(tree.sepsets) == len(tree.clusters) - 1
    nothing = torch.full((1, len(model.variables)), -1)
    for (i, j), sepset in tree.sepsets.items():
        assert set(sepset) == set(tree.clusters[i]) & set(tree.clusters[j])
        assert set(sepset) not in (set(tree.clusters[i]), set(tree.clusters[j]))
        groups = [*map(sorted, tree.sides(i, j)), list(sepset)]
        assert sorted(name for group in groups for name in group) == sorted(model.variables)
        joint = enumerate_joint(model, nothing, [name for group in groups for name in group])
        joint = joint.reshape([math.prod(len(model.states[v]) for v in group) for group in groups])
        assert_close(joint * joint.sum((0, 1)), joint.sum(1)[:, None] * joint.sum(0), 1e-12)


@pytest.mark.parametrize(
    ("clusters", "sepsets", "message"),
    [
        (["ab", "bc", "ca"], {(0, 1): "b", (1, 2): "c"}, "for a: no path .* 0 and 2.* loses"),
        (["ab", "ab", "ac"], [(0, 1), (1, 2), (0, 2)], "for a: .* loop .* twice"),
        (["ab", "bc"], {(0, 1): "a"}, r"sepset \(0, 1\) holds a"),
        (["ab", "bc"], [(0, 2)], "must join two of the 2 clusters"),
        (["ab", "bc"], [(0, 1), (1, 0)], "given twice"),
        (["aa"], [], "holds a twice"),
    ],
)
def test_an_invalid_graph_is_refused_with_its_fault(clusters, sepsets, message):
    with pytest.raises(tb.ModelError, match=message):
        tb.ClusterGraph(map(list, clusters), sepsets)


@pytest.mark.parametrize(
    ("clusters", "assignment", "message"),
    [
        ([["rain", "holmes", "sprinkler"], ["rain"]], None, 'no cluster covers the table "watson"'),
        (
            [["rain", "holmes", "sprinkler"], ["rain", "watson"]],
            {"holmes": 1},
            "cluster 1 does not",
        ),
        ([["rain", "holmes", "sprinkler"], ["rain", "watson"]], {"snow": 1}, "no such table"),
        ([["rain", "holms"], ["rain"]], None, 'Did you mean "holmes"'),
    ],
)
def test_a_graph_that_does_not_fit_the_model_is_refused(clusters, assignment, message):
    with pytest.raises(tb.ModelError, match=message):
        tb.LoopyBP(holmes(), graph=tb.ClusterGraph(clusters, [(0, 1)], assignment))


@settings(max_examples=40)
@given(models(spreads=(1, 60)), randoms, st.sampled_from([1, 9]))
def test_a_clique_tree_is_calibrated_exactly_by_two_messages_an_edge(backend, model, random, cases):
    indices = random_indices(random, model, cases)
    found = tb.CliqueTreeBP(model, backend=backend, **DOUBLE).calibrate(indices)
    graph = found.graph
    assert sorted(found.schedule) == sorted(found.messages)
    assert len(found.schedule) == 2 * (len(graph.clusters) - 1)
    assert_close(found.log_evidence, log_joint(model, indices).flatten(1).logsumexp(1), 1e-9)
    for scope, belief in zip(graph.clusters, found.beliefs, strict=True):
        assert_close(belief, enumerate_joint(model, indices, scope), 1e-9)
    for (i, j), scope in graph.sepsets.items():
        assert_close(found.sepset_beliefs[j, i], enumerate_joint(model, indices, scope), 1e-9)


def random_loopy(random, kind, backend, **options):
    field = random_markov(random, 6, most_states=3)
    return field, tb.LoopyBP(field, kind, cluster_size=6, backend=backend, **DOUBLE, **options)


@settings(max_examples=25)
@given(randoms, st.sampled_from(["bethe", "join"]), st.sampled_from(["parallel", "sequential"]))
def test_converged_neighbours_agree_on_their_sepset(backend, random, kind, schedule):
    _, engine = random_loopy(random, kind, backend, schedule=schedule, tol=1e-13, max_iter=2000)
    found = engine.calibrate()
    assert found.converged
    for (i, j), sepset in found.graph.sepsets.items():
        product = found.messages[i, j] * found.messages[j, i]
        assert_close(found.sepset_beliefs[i, j], product / product.sum(), 1e-12)
        for end in (i, j):
            marginal = summed_to(found.beliefs[end], found.graph.clusters[end], sepset)
            assert_close(marginal, found.sepset_beliefs[i, j], 1e-9)


@settings(max_examples=25)
@given(randoms, st.sampled_from(["bethe", "join"]), st.integers(0, 3))
def test_beliefs_reparameterise_the_model_after_any_number_of_sweeps(backend, random, kind, sweeps):
    field, engine = random_loopy(random, kind, backend, schedule="parallel", tol=0, max_iter=sweeps)
    found = engine.calibrate()
    product = torch.ones((), dtype=torch.float64)
    for scope, belief in zip(found.graph.clusters, found.beliefs, strict=True):
        product = product * spread_over(field, belief, scope)
    for edge, scope in found.graph.sepsets.items():
        product = product / spread_over(field, found.sepset_beliefs[edge], scope)
    expected = enumerate_joint(field, torch.full((1, 6), -1), field.variables)[0]
    assert_close(product / product.sum(), expected, 1e-9)


def test_a_learner_sends_one_message_at_a_time(backend):
    clusters = [("holmes", "sprinkler", "rain"), ("watson", "rain")]
    graph = tb.ClusterGraph(clusters, [(0, 1)], {"rain": 1})
    engine = tb.LoopyBP(holmes(), graph, backend=backend)
    start = engine.calibrate({"holmes": "wet"}, schedule=[])
    assert start.graph.clusters == tuple(clusters)
    assert start.messages[0, 1].tolist() == start.messages[1, 0].tolist() == [0.5, 0.5]

    halfway = start.send(0, 1)
    assert_close(halfway.messages[0, 1], [0.09 / 1.09, 1 / 1.09], 1e-6)
    assert_close(halfway.beliefs[1].sum(1), [0.21176471, 0.78823529], 1e-6)
    assert halfway.messages[1, 0].tolist() == start.messages[0, 1].tolist() == [0.5, 0.5]

    done = halfway.send(1, 0)
    assert_close(done.beliefs[0][1].sum(1)[1], 0.338235, 1e-6)
    assert_close(
        done.beliefs[0], engine.calibrate({"holmes": "wet"}, schedule=[(1, 0)]).beliefs[0], 1e-7
    )
    with pytest.raises(tb.EvidenceError, match=r"\(0, 2\) is not"):
        done.send(0, 2)


def test_a_sepset_may_be_less_than_its_ends_share(backend):
    field = tb.MarkovNetwork({"a": 2, "b": 2})
    first, second = torch.tensor([[9.0, 1], [1, 3]]), torch.tensor([[1.0, 2], [5, 1]])
    field.add_factors([("a", "b")] * 2, [first, second])
    clusters, sepsets = (
        [["a", "b"], ["a", "b"], ["b"]],
        {(0, 1): ["a"], (0, 2): ["b"], (1, 2): ["b"]},
    )
    engine = tb.LoopyBP(field, tb.ClusterGraph(clusters, sepsets, {0: 0, 1: 1}), backend=backend)
    assert_close(engine.calibrate(schedule=[(1, 0)]).messages[1, 0], [1 / 3, 2 / 3], 1e-6)


def test_a_tree_too_large_to_calibrate_is_refused(backend):
    with pytest.raises(tb.IntractableError, match="bytes"):
        tb.CliqueTreeBP(grid(30), backend=backend, memory_limit=2**28).calibrate()


def test_a_clique_whose_belief_cannot_fit_is_refused_before_planning():
    field = tb.MarkovNetwork({str(index): 2 for index in range(40)})
    field.add_factors(combinations(field.variables, 2), torch.ones(2, 2))
    with pytest.raises(tb.IntractableError, match=f"{2**40:,} entries"):
        tb.CliqueTreeBP(field).calibrate()


def test_an_edge_on_a_loop_has_no_sides():
    graph = tb.ClusterGraph.bethe(grid(2))
    with pytest.raises(tb.ModelError, match="lies on a loop"):
        graph.sides(*next(iter(graph.sepsets)))


def test_an_empty_batch_calibrates_to_empty_beliefs(backend):
    assert tb.CliqueTreeBP(holmes(), backend=backend).calibrate([]).beliefs[0].shape[0] == 0
    assert np.shape(tb.LoopyBP(holmes(), backend=backend).marginals([]).converged) == (0,)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (tb.ClusterGraph.bethe, "bethe needs a network, not a CliqueTreeBP"),
        (tb.ClusterGraph.clique_tree, "clique_tree needs a network"),
        (lambda engine: tb.ClusterGraph.join(engine, 8), "join needs a network"),
        (lambda engine: tb.ClusterGraph.join(engine.model, "8"), "cluster_size must be a number"),
        (lambda engine: tb.ClusterGraph(engine.model, []), "clusters must be a list of lists"),
        (lambda _: tb.ClusterGraph([1, 2], []), "Cluster 0 must be a list of names, not 1"),
        (tb.ClusterGraph([], []).validate, "validate needs a network"),
    ],
)
def test_a_wrong_argument_is_named(use, message):
    with pytest.raises(tb.ModelError, match=message):
        use(tb.CliqueTreeBP(holmes()))
