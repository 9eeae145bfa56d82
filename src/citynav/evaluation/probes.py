"""What the goal LSTM knows: decoders of position, goal position and goal direction."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.distance import cdist
from torch import Tensor
from torch.nn import functional

from citynav.agents.network import decoder
from citynav.city.geodesy import bearing_deg, wrap_deg
from citynav.city.graph import StreetGraph
from citynav.envs.goals import NO_GOAL
from citynav.envs.world import BIN_DEG, HEADING_BINS, heading_bin
from citynav.errors import CitynavError
from citynav.evaluation.episodes import Episodes, play
from citynav.evaluation.policies import TrainedAgent
from citynav.learning.optimisers import adam, descend
from citynav.progress import progress_bar

ERRORS = tuple(
    f"{name}_{kind}_{unit}"
    for name, unit in (("position", "m"), ("goal", "m"), ("direction", "deg"))
    for kind in ("error", "chance")
)
_EPISODES, _TESTED_EPISODES, _STEPS = 64, 16, 250
_UPDATES, _BATCH, _LEARNING_RATE = 1000, 256, 0.003


class Probed(NamedTuple):
    errors: dict[str, float]
    true_xy_m: np.ndarray  # [T, 2], along one episode that no decoder saw
    decoded_xy_m: np.ndarray
    goal_xy_m: np.ndarray
    decoded_goal_xy_m: np.ndarray


def probe(agent: TrainedAgent, seed: int) -> Probed:
    """Play short episodes, fit decoders to most of them, and test those on the rest."""
    hidden: list[Tensor] = []
    policy = agent.policy(watch=lambda outputs: hidden.append(outputs.goal_hidden[0].cpu()))
    episodes = play(agent.city, agent.task, policy, _EPISODES, seed, most_steps=_STEPS)
    if (episodes.goal_node == NO_GOAL).any():
        raise CitynavError(
            f"the probes decode goals, and {agent.task.kind} does not always give one"
        )
    return decode(agent.city.graph, episodes, torch.stack(hidden).float(), seed)


def decode(graph: StreetGraph, episodes: Episodes, hidden: Tensor, seed: int) -> Probed:
    """Decode the goal LSTM's `hidden` `[T, B, 256]` at the first T steps of `episodes`.

    Each mean error comes with its `chance` level, which is the error of the best fixed guess.
    """
    node, facing_deg, goal_node, _ = (field[: len(hidden)] for field in episodes)
    cells = np.arange(graph.cell.max() + 1)
    cell_xy_m = np.stack([ndimage.mean(axis, graph.cell, cells) for axis in graph.xy_m.T], axis=1)
    errors, shown = [], []
    for nodes in (node, goal_node):
        true_m = graph.xy_m[nodes[:, :_TESTED_EPISODES]]
        decoded_m = cell_xy_m[_guess(hidden, graph.cell[nodes], len(cells), seed)]
        errors.append(np.linalg.norm(decoded_m - true_m, axis=-1).mean())
        errors.append(cdist(cell_xy_m, true_m.reshape(-1, 2)).mean(axis=1).min())
        shown += [true_m[:, 0], decoded_m[:, 0]]
    turn_deg = (bearing_deg(graph.xy_m[goal_node] - graph.xy_m[node]) - facing_deg) % 360
    bin_deg = (np.arange(HEADING_BINS) + 0.5) * BIN_DEG
    guesses_deg = [bin_deg[_guess(hidden, heading_bin(turn_deg), HEADING_BINS, seed)], *bin_deg]
    off_deg = [abs(wrap_deg(each - turn_deg[:, :_TESTED_EPISODES])).mean() for each in guesses_deg]
    errors += [off_deg[0], min(off_deg[1:])]
    return Probed(dict(zip(ERRORS, map(float, errors), strict=True)), *shown)


def _guess(hidden: Tensor, label: np.ndarray, classes: int, seed: int) -> np.ndarray:
    """Predict the labels `[T, 16]` of the test episodes, by a decoder fitted to the others."""
    inputs = hidden[:, _TESTED_EPISODES:].flatten(0, 1)
    labels = torch.as_tensor(label[:, _TESTED_EPISODES:]).flatten()
    mean, spread = inputs.mean(dim=0), inputs.std(dim=0) + 1e-3
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = decoder(classes)
        optimiser = adam(model.parameters())
        batches = torch.randint(len(labels), (_UPDATES, _BATCH))
        bar = progress_bar(batches, "fitting a probe", unit=" batches", leave=False)
        for update, rows in enumerate(bar):
            functional.cross_entropy(model((inputs[rows] - mean) / spread), labels[rows]).backward()
            descend(optimiser, _LEARNING_RATE * (1 - update / _UPDATES))
    with torch.no_grad():
        return model((hidden[:, :_TESTED_EPISODES] - mean) / spread).argmax(dim=-1).numpy()
