"""Separate random streams for each part of a run."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    WORLD = 0
    GOALS = 1
    POLICY = 2
    LEARNER = 3
    SURVEY = 4
    EVALUATION = 5
    GOAL_RELABELLING = 6
    COINS = 7
    LEARNERS = 8
    DAYS = 9
    GROUPS = 10


def stream_seed(seed: int, stream: Stream, start_step: int = 0) -> int:
    """A seed that shares nothing with other streams, nor with the run before it was resumed."""
    sequence = np.random.SeedSequence(seed, spawn_key=(stream, start_step))
    return int(sequence.generate_state(1, np.uint64)[0]) >> 1


def agent_generators(seed: int, agents: int) -> list[np.random.Generator]:
    """One generator for each agent, so that its luck depends on no other agent's actions."""
    return np.random.default_rng(seed).spawn(agents)
