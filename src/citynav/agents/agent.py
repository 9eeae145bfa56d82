"""A trained agent, for use outside citynav."""

from collections.abc import Mapping
from os import PathLike

import numpy as np

from citynav.agents.actor import Actor
from citynav.agents.checkpoints import load_checkpoint
from citynav.agents.devices import pick_device
from citynav.city.projection import VIEW_SHAPE
from citynav.errors import CitynavError


class Agent:
    """One courier. It remembers the episode so far, and its own last action."""

    def __init__(self, run: str | PathLike[str], device: str, seed: int) -> None:
        weights = load_checkpoint(run)
        self._goal_shape = (weights.facts["goal_size"],)
        self._actor = Actor(weights, pick_device(device), seed, training=False)
        self._first = True

    def reset(self) -> None:
        """Call before each episode."""
        self._first = True

    def act(self, observation: Mapping[str, np.ndarray], reward: float = 0.0) -> int:
        """The action for a `citynav/Courier-v0` observation and the reward that came with it."""
        view, goal = np.array(observation["view"]), np.array(observation["goal"])
        if view.shape != VIEW_SHAPE or view.dtype != np.uint8:
            raise CitynavError(f"the view is {view.dtype} {view.shape}, not uint8 {VIEW_SHAPE}")
        if goal.shape != self._goal_shape:
            raise CitynavError(
                f"the goal has shape {goal.shape}, not {self._goal_shape}: is it from another city?"
            )
        decision = self._actor.act(
            view[None], goal[None], np.array([reward]), np.array([self._first])
        )
        self._first = False
        return int(decision.action)
