import numpy as np
import torch

from citynav.envs.tasks import TaskSettings
from citynav.evaluation.episodes import play
from citynav.evaluation.policies import oracle
from citynav.evaluation.probes import decode


def test_probes_find_what_is_there_and_not_what_is_not(town, monkeypatch):
    """A memory that holds the agent's node and noise, and nothing of the goal."""
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 200)
    monkeypatch.setattr("citynav.evaluation.probes._UPDATES", 150)
    episodes = play(town, TaskSettings(), oracle(town, TaskSettings()), 32, seed=0)
    rng = np.random.default_rng(0)
    episodes = episodes._replace(goal_node=rng.integers(200, size=episodes.node.shape))
    hidden = rng.normal(size=(200, 256))[episodes.node[:200]] + rng.normal(size=(200, 32, 256))
    errors = decode(town.graph, episodes, torch.tensor(hidden).float(), seed=0).errors
    assert errors["position_error_m"] < 45 < errors["position_chance_m"] / 2
    assert errors["goal_error_m"] > 0.95 * errors["goal_chance_m"]
