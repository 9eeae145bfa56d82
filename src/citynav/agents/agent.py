"""The policy that a checkpoint holds, and its interface for use outside citynav."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from citynav.agents.actor import Actor, Policy
from citynav.agents.checkpoint import load_checkpoint
from citynav.agents.devices import pick_device
from citynav.agents.mapped import MappedPolicy
from citynav.agents.network import CityNav
from citynav.agents.weights import Weights, city_records_of, pathway_for
from citynav.city.store import open_city
from citynav.envs.grid import Board
from citynav.errors import CitynavError
from citynav.user_classes import trusted

Observation = Mapping[str, np.ndarray] | Sequence[int] | np.ndarray


def trained_policy(weights: Weights, device: torch.device, seed: int, pathway: int = -1) -> Policy:
    if weights.is_mapped:
        return MappedPolicy(weights, device, seed, pathway)
    return Actor(weights, device, seed, training=False, pathway=pathway)


@dataclass(frozen=True)
class _LiveWeights(Weights):
    """Weights that build their network by copying a user's `module`, with its changes and hooks."""

    module: CityNav

    def build_network(self) -> CityNav:
        return deepcopy(self.module)


class Agent:
    """One agent, or one for each row of a batch. It remembers each episode and its last action."""

    def __init__(
        self, run: str | PathLike[str], city: str | PathLike[str] | None, device: str, seed: int
    ) -> None:
        weights = self._weights = load_checkpoint(run)
        self._run, self._trusted = Path(run).absolute(), trusted()
        self._city = None if city is None else Path(city).absolute()
        pathway = (
            -1 if city is None else pathway_for(open_city(city), city_records_of(weights), run)
        )
        self._board = weights.board
        self._policy = trained_policy(weights, pick_device(device), seed, pathway)
        self._module: CityNav | None = None
        self._first, self._is_batch = np.ones(0, bool), False

    def reset(self, mask: ArrayLike | None = None) -> None:
        """Call before each episode. In a batch, `mask` `[B]` marks the only agents that start."""
        if mask is None or not len(self._first):
            self._first[:] = True
        else:
            self._first = self._first | _for_each("mask", mask, len(self._first), bool)

    def act(
        self, observation: Observation, reward: ArrayLike = 0.0, done: ArrayLike = False
    ) -> Any:
        """The action for an observation and the reward that came with it; for a batch, `[B]`.

        `done` says that this observation ends an episode, so that the next starts another. That
        is how a vector environment resets by itself: pass it `terminated | truncated`.
        """
        if self._board:
            views, goals, is_batch = _split_states(self._board, np.asarray(observation))
        else:
            views, goals, is_batch = self._split_observations(observation)
        agents = len(views)
        rewards = _for_each("reward", reward, agents, float)
        ended = _for_each("done", done, agents, bool)
        if not (np.isfinite(rewards).all() and np.isfinite(goals).all()):
            raise CitynavError("a goal or a reward is not finite: the policy would give NaN")
        first = self._first if len(self._first) == agents else np.ones(agents, bool)
        actions = self._policy.choose(views, goals, rewards, first)
        self._first, self._is_batch = ended, is_batch
        return actions.copy() if is_batch else int(actions[0])

    @property
    def logits(self) -> np.ndarray:
        """The actions' logits at the latest `act`: `[5]`, or `[B, 5]` for a batch."""
        return self._latest(self._acted().outputs.logits)

    @property
    def value(self) -> Any:
        """The estimate of the return at the latest `act`: a number, or `[B]` for a batch."""
        value = self._latest(self._acted().outputs.value)
        return value if self._is_batch else float(value)

    @property
    def module(self) -> nn.Module:
        """The network, in float32. Hooks on it and changes to it apply from the next `act`."""
        if self._module is None:
            self._module = self._actor().unrounded(self._weights)
        return self._module

    def _present_weights(self) -> Weights:
        """The checkpoint, with any changes that the user has made to `module`."""
        if self._module is None:
            return self._weights
        return _LiveWeights(self._weights.tensors, self._weights.metadata, self._module)

    def _actor(self) -> Actor:
        if not isinstance(self._policy, Actor):
            raise CitynavError("the mapped agent has no network, and so no logits and no value")
        return self._policy

    def _acted(self) -> Actor:
        actor = self._actor()
        if not len(self._first):
            raise CitynavError("there are no logits and no value before the first act")
        return actor

    def _latest(self, output: Tensor) -> np.ndarray:
        values = output[0].numpy(force=True).copy()
        return values if self._is_batch else values[0]

    def _split_observations(self, observation: Observation) -> tuple[np.ndarray, np.ndarray, bool]:
        """Views `[B, H, W, 3]`, goals `[B, K]`, and whether they came as a batch."""
        if not isinstance(observation, Mapping) or {"view", "goal"} - observation.keys():
            raise CitynavError("this agent learned a city: it takes a mapping of view and goal")
        view, goal = np.array(observation["view"]), np.array(observation["goal"])
        batch = view.shape[:1] if view.ndim == 4 and len(view) else ()
        if view.shape != (wanted := batch + self._policy.view_shape) or view.dtype != np.uint8:
            raise CitynavError(f"the view is {view.dtype} {view.shape}, not uint8 {wanted}")
        if goal.shape != (wanted := (*batch, self._policy.goal_size)):
            raise CitynavError(
                f"the goal has shape {goal.shape}, not {wanted}: is it from another city?"
            )
        return (view, goal, True) if batch else (view[None], goal[None], False)


def _for_each(name: str, values: ArrayLike, agents: int, dtype: type) -> np.ndarray:
    if np.shape(values) not in ((), (agents,)):
        raise CitynavError(f"{name} has shape {np.shape(values)}, for a batch of {agents}")
    return np.broadcast_to(values, agents).astype(dtype)


def _split_states(board: Board, state: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """The surroundings `[B, S]`, the goal's offset `[B, 2]`, and whether they came as a batch."""
    if state.shape[-1:] != (board.state_size,) or state.ndim > 2 or not state.size:
        raise CitynavError(
            f"this agent learned GridWorld states of {board.state_size} numbers, not {state.shape}"
        )
    states, is_batch = np.atleast_2d(state), state.ndim == 2
    if not board.goal_included_in_state:
        return states, np.zeros((len(states), 2)), is_batch
    columns = [-2, -1] if board.state_mode == "relative" else [2, 3]
    return np.delete(states, columns, axis=1), states[:, columns], is_batch
