from functools import cache

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

from citynav.envs.grid import Board, GridBatch, Obstacle
from citynav.evaluation.policies import at_random, grid_oracle
from citynav.evaluation.scoring import BoardScorer

MOVES = [(0, 0), (0, -1), (0, 1), (-1, 0), (1, 0)]
obstacles = st.builds(
    Obstacle,
    x=st.integers(0, 3),
    y=st.integers(0, 2),
    dir=st.integers(0, 4),
    method=st.sampled_from(["reflect", "keep"]),
)


def slow_step(agent, others, goal, action):
    """The rules on a 4x3 board, one thing at a time."""

    def moved(x, y, direction):
        dx, dy = MOVES[direction]
        return (x + dx, y + dy) if 0 <= x + dx < 4 and 0 <= y + dy < 3 else None

    after = []
    for x, y, direction, method in others:
        x, y = moved(x, y, direction) or (x, y)
        if method == "reflect" and not moved(x, y, direction):
            direction = [0, 2, 1, 4, 3][direction]
        after.append((x, y, direction, method))
    reward = -0.1 if moved(*agent, action) else -1.1
    agent = moved(*agent, action) or agent
    if any(agent == other[:2] for other in after):
        return agent, tuple(after), reward - 1, False
    return agent, tuple(after), reward + (agent == goal), agent == goal


def plain(given_obstacles):
    return tuple((o.x, o.y, o.dir, o.method) for o in given_obstacles)


@given(st.lists(obstacles, max_size=4), st.integers(0, 999))
def test_the_batch_follows_the_slow_rules(others, seed):
    board = Board(
        width=4,
        height=3,
        state_mode="absolute",
        start_method="random",
        goal_method="random",
        obstacles=others,
    )
    batch = GridBatch(board, 5, np.random.default_rng(seed))
    batch.reset()
    slow = [(tuple(xy), plain(others)) for xy in batch.agent_xy.tolist()]
    for actions in batch.rng.integers(5, size=(12, 5)):
        outcome, states = batch.step(actions, board.rewards), batch.states()
        for row, goal in enumerate(map(tuple, batch.goal_xy.tolist())):
            (x, y), after, reward, done = slow_step(*slow[row], goal, actions[row])
            slow[row] = (x, y), after
            listed = [value for o in after for value in (o[0] - x, o[1] - y, o[2])]
            assert states[row].tolist() == [x, y, goal[0] - x, goal[1] - y, *listed]
            assert (outcome.reward[row], outcome.arrived[row]) == (pytest.approx(reward), done)


@given(st.lists(obstacles, max_size=4))
def test_the_oracle_earns_what_a_search_of_every_way_does(others):
    @cache
    def best(agent, around, steps):
        outcomes = (slow_step(agent, around, (3, 2), action) for action in range(5))
        return max(
            r + (0 if done or steps == 1 else best(a, o, steps - 1)) for a, o, r, done in outcomes
        )

    score, _ = BoardScorer(Board(width=4, height=3, obstacles=others), 9, 1, 0).score(
        grid_oracle(9)
    )
    assert score["return"] == pytest.approx(best((0, 0), plain(others), 9), abs=1e-5)


def test_wandering_obstacles_have_no_oracle():
    board = Board(obstacles=[Obstacle(x=3, y=3, method="random")])
    score, _ = BoardScorer(board, 20, 50, 0).score(at_random)
    assert score["oracle_return"] is None and score["fail_rate"] > 0.9


@pytest.mark.parametrize("mode", ["relative", "absolute"])
def test_passes_gymnasiums_checker(mode):
    options = {"start_method": "random", "obstacles": [{"x": 1, "y": 1, "method": "random"}]}
    check_env(gymnasium.make("citynav/GridWorld-v0", state_mode=mode, **options).unwrapped)


def test_arriving_terminates_and_time_truncates():
    options = {"width": 3, "height": 1, "state_mode": "absolute", "episode_steps": 2}
    env = gymnasium.make_vec("citynav/GridWorld-v0", 2, render_mode="ansi", **options)
    env.reset(seed=0)
    env.step([4, 0])
    _, reward, terminated, truncated, _ = env.step([4, 0])
    np.testing.assert_allclose([reward, terminated, truncated], [[0.9, -0.1], [1, 0], [0, 1]], 1e-6)
    assert "|S # A |" in env.render()[0]
    states, reward, *_ = env.step([4, 4])
    assert states.tolist() == [[0, 0, 2, 0]] * 2 and not reward.any()
