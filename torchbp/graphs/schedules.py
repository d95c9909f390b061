"""The orders in which a sweep sends a cluster graph's messages."""

from typing import NamedTuple

import numpy as np

from torchbp.graphs.clusters import Clusters


class Schedule(NamedTuple):
    """Stages run in order, and all the messages of one are made from the state before it."""

    messages: np.ndarray
    stages: np.ndarray  # Of each entry of `messages`.


def listed_schedule(messages: list[int], graph: Clusters) -> Schedule:
    """The same as one after another. Each goes as early as it can, so that they share stages."""
    senders, receivers = graph.senders[messages].tolist(), graph.receivers[messages].tolist()
    # The last stage in which each cluster sends and receives, and in which each message is sent.
    sends, receives = [-1] * len(graph.scopes), [-1] * len(graph.scopes)
    sent: dict[int, int] = {}
    stages = []
    for message, sender, receiver in zip(messages, senders, receivers, strict=True):
        stage = sent[message] = 1 + max(receives[sender], sends[receiver], sent.get(message, -1))
        sends[sender], receives[receiver] = (
            max(sends[sender], stage),
            max(receives[receiver], stage),
        )
        stages.append(stage)
    return Schedule(np.array(messages, np.int64), np.array(stages, np.int64))


def parallel_schedule(graph: Clusters) -> Schedule:
    """All at once; but in a Bethe graph, those from variables and then those from factors."""
    messages, tables = np.arange(2 * len(graph.edges)), len(graph.homes)
    factors, variables = graph.edges.T
    bethe = (
        np.array_equal(graph.homes, np.arange(tables))
        and (graph.scopes.lengths[tables:] == 1).all()
        and ((factors < tables) & (variables >= tables)).all()
    )
    return Schedule(messages, (1 - messages % 2) * bethe)


def sequential_schedule(graph: Clusters) -> tuple[Schedule, bool]:
    """Inwards to the root of a breadth-first search and out again, and whether there is no loop.

    Each message is sent once. Without a loop, each is sent after all those that feed it.
    """
    senders, receivers = graph.senders, graph.receivers
    levels, parts = breadth_first_levels(graph)
    top = levels.max(initial=0)
    inwards = levels[senders] > levels[receivers]
    stages = np.where(inwards, top - levels[senders], top + levels[senders])
    return Schedule(np.arange(len(senders)), stages), len(graph.edges) == len(graph.scopes) - parts


def breadth_first_levels(graph: Clusters) -> tuple[np.ndarray, int]:
    """Each cluster's level, which none of its neighbours shares; and the connected parts."""
    # Imported here because it loads Numba.
    from torchbp.graphs.levels import levels_of

    starts = np.concatenate([[0], np.bincount(graph.senders, minlength=len(graph.scopes)).cumsum()])
    return levels_of(starts, graph.receivers[np.argsort(graph.senders, kind="stable")])
