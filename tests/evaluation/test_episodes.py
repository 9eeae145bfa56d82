import io

import numpy as np
import pytest
from PIL import Image

from citynav.envs.tasks import TaskSettings
from citynav.evaluation.episodes import Episodes, measure, play, spread
from citynav.evaluation.policies import heuristic, oracle
from citynav.evaluation.sketches import GOAL, animate

TASK = TaskSettings()


@pytest.fixture(scope="module")
def best(town):
    return play(town, TASK, oracle(town, TASK), 6, seed=0)


def test_the_oracle_is_perfect(town, best):
    found = measure(town.graph, TASK, best, best)
    assert best.node.shape == (1001, 6)
    assert (found["oracle_ratio"], found["fail_rate"], found["spl"]) == (1, 0, 1)


def test_every_policy_gets_the_same_starts_and_first_goals(town, best):
    wandering = play(town, TASK, heuristic(town), 6, seed=0)
    for ours, theirs in zip(wandering, best, strict=True):
        np.testing.assert_array_equal(ours[0], theirs[0])
    assert 0 < measure(town.graph, TASK, wandering, best)["oracle_ratio"] < 0.3


def test_measures_of_a_trip_worked_by_hand(make_graph):
    """Eastwards to node 5: four moves needed and eight taken. Then it stands still."""
    graph = make_graph([(90 * i, 0) for i in range(6)])
    node = np.array([0, 0, 0, 1, 2, 2, 3, 3] + [4] * 13)[:, None]
    goal_node = np.array([5] * 8 + [0] * 13)[:, None]
    goal_reward = 5.0 * (np.arange(21) == 8)[:, None]
    episodes = Episodes(node, np.full(node.shape, 90.0), goal_node, goal_reward)
    assert measure(graph, TASK, episodes, episodes._replace(goal_reward=4 * goal_reward)) == {
        "goal_reward": 5,
        "oracle_goal_reward": 20,
        "oracle_ratio": 0.25,
        "fail_rate": 0.5,
        "half_trip_steps": 6,
        "spl": 0.25,
    }


def test_the_standard_error_is_the_scatter_of_the_score_over_seeds():
    rng = np.random.default_rng(0)
    best = rng.uniform(200, 900, (2000, 64))
    reward = best * rng.uniform(0.4, 1, best.shape)
    told = [
        spread({"goal_reward": r, "oracle_goal_reward": b})
        for r, b in zip(reward, best, strict=True)
    ]
    scatter = (reward.mean(axis=1) / best.mean(axis=1)).std()
    errors = [each["oracle_ratio_stderr"] for each in told]
    assert np.mean(errors) == pytest.approx(scatter, rel=0.05)
    alone = spread({"goal_reward": reward[0, :1], "oracle_goal_reward": best[0, :1]})
    assert alone["goal_reward_std"] is alone["oracle_ratio_stderr"] is None


def test_the_animation_shows_the_view_beside_the_map(town, best):
    gif = Image.open(io.BytesIO(animate(town, 100, best, steps=20)))
    assert (gif.n_frames, gif.width) == (21, 2 * gif.height)
    gif.seek(20)
    shown = np.array(gif.convert("RGB"))[::4, : gif.height : 4].astype(int)
    assert np.abs(shown - town.views(best.node[20, :1], best.bearing_deg[20, :1])[0]).mean() < 6


def test_the_goal_keeps_its_colour_beside_a_dark_and_grainy_view(town, best):
    film = list(np.random.default_rng(0).integers(0, 90, (3, 84, 84, 3), np.uint8))
    shown = np.array(Image.open(io.BytesIO(animate(town, 100, best, 2, film))).convert("RGB"))
    assert np.abs(shown.astype(int) - GOAL).max(axis=-1).min() < 16
