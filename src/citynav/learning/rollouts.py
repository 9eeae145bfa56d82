"""The rollout: what is kept of each step for the learner, and the buffer that gathers it."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from citynav.agents.actor import PolicyOutput, Views
from citynav.agents.devices import upload
from citynav.agents.network import HIDDEN, STATE_SHAPE, Inputs
from citynav.agents.route_table import TURN_SECTORS
from citynav.envs.tasks import TaskStep
from citynav.envs.world import Poses
from citynav.errors import CitynavError
from citynav.perception.features import DESCRIPTOR_SIZE

HOME = ""  # the group of actors that starts and stops with its trainer

Step = dict[str, Any]
"""One step of B agents, under the names of a rollout's fields. Each leads with `[B]`."""


class _Column(NamedTuple):
    """What one agent's row of a field holds."""

    dtype: torch.dtype | None  # None is the actor's precision
    shape: tuple[int | str, ...] = ()  # a name stands for a size of the run's


@dataclass(frozen=True)
class Rollout:
    """T + 1 steps of B agents. Each tensor leads with `[T + 1, B]`, except `state`.

    Row t holds an observation, the reward that came with it, and the action that answered it.
    The last row only gives a value to bootstrap from, and is also the next rollout's first.
    """

    pathway: int  # of the city, counted back from the network's last
    group: str  # of the actors that drove it
    views: list[Views]  # one batch a step, not copied; empty where the encoder needs none

    # From the world. The policy is told none of these but `first`.
    node: Annotated[Tensor, _Column(torch.int64)]
    xy_m: Annotated[Tensor, _Column(torch.float64, (2,))]
    bearing_deg: Annotated[Tensor, _Column(torch.float64)]
    first: Annotated[Tensor, _Column(torch.bool)]
    # From the task.
    goal_node: Annotated[Tensor, _Column(torch.int64)]
    goal_code: Annotated[Tensor, _Column(torch.float32, ("goal",))]
    reward: Annotated[Tensor, _Column(torch.float32)]
    goal_reward: Annotated[Tensor, _Column(torch.float32)]
    terminal: Annotated[Tensor, _Column(torch.bool)]
    # From the policy.
    action: Annotated[Tensor, _Column(torch.int64)]
    last_action: Annotated[Tensor, _Column(torch.int64)]
    log_prob: Annotated[Tensor, _Column(torch.float32)]
    version: Annotated[Tensor, _Column(torch.int64)]
    features: Annotated[Tensor, _Column(None, ("features",))]
    keep: Annotated[Tensor, _Column(torch.bool, (HIDDEN,))]
    state: Annotated[Tensor, _Column(None, STATE_SHAPE)]  # [B, 4, 256], before the first row
    descriptor: Annotated[Tensor | None, _Column(torch.float32, (DESCRIPTOR_SIZE,))] = None
    advice: Annotated[Tensor | None, _Column(torch.float32, (TURN_SECTORS,))] = None

    @property
    def agent_steps(self) -> int:
        return self.action[:-1].numel()

    @property
    def moved(self) -> Tensor:
        """Bool `[T, B]`: whether each action took its agent elsewhere, within one episode."""
        return (self.xy_m[1:] != self.xy_m[:-1]).any(dim=-1) & ~self.first[1:]

    def to(self, device: torch.device) -> "Rollout":
        moved: dict[str, Any] = {
            name: upload(each, device) for name, each in vars(self).items() if torch.is_tensor(each)
        }
        return replace(self, **moved)

    def of(self, agents: slice) -> "Rollout":
        """The part of the rollout that belongs to those agents. It shares the rollout's memory."""
        parts: dict[str, Any] = {
            name: each[:, agents] for name, each in vars(self).items() if torch.is_tensor(each)
        }
        parts |= {"state": self.state[agents], "views": [each[agents] for each in self.views]}
        return replace(self, **parts)

    def inputs(self) -> Inputs:
        return Inputs(self.goal_code, self.last_action, self.reward, self.first, self.advice)


_COLUMNS: dict[str, _Column] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Rollout, include_extras=True).items()
    if hasattr(hint, "__metadata__")
}


def step_of(views: Views | None, poses: Poses, task: TaskStep, policy: PolicyOutput) -> Step:
    """Gather one step's fields. `views` is None where the learner reuses the actor's features."""
    return step_from(views, poses._asdict() | task._asdict() | policy._asdict())


def step_from(views: Views | None, fields: Mapping[str, Any]) -> Step:
    step = {
        name: torch.as_tensor(fields[name]) for name in _COLUMNS if fields.get(name) is not None
    }
    return step if views is None else step | {"views": views}


def check_step(
    step: Step, agents: int, sizes: Mapping[str, int], ranges: Mapping[str, range]
) -> None:
    """Raise unless a step from another process fits the columns, and its numbers the `ranges`."""
    for name in (name for name in _COLUMNS if name in step):
        values, column = step[name], _COLUMNS[name]
        shape = (agents, *(sizes[size] if isinstance(size, str) else size for size in column.shape))
        if values.shape != shape or values.dtype != (column.dtype or values.dtype):
            raise CitynavError(f"{name} is {values.dtype} {tuple(values.shape)}, for {shape}")
        if values.is_floating_point() and not values.sum().isfinite():
            raise CitynavError(f"{name} is not finite")
        if (span := ranges.get(name)) and not span[0] <= values.min() <= values.max() <= span[-1]:
            raise CitynavError(f"{name} is not from {span[0]} to {span[-1]}")


class RolloutBuffer:
    """Cuts consecutive steps, from an episode's first on, into rollouts of `length` actions."""

    def __init__(self, length: int, pathway: int = -1, group: str = "") -> None:
        self._length, self._source = length, (pathway, group)
        self._last_action: Tensor | None = None
        self._row = 0

    def add(self, step: Step) -> Rollout | None:
        """Copies the step into its row. Returns the rollout that this fills, if it does."""
        action, last = step["action"], self._last_action
        step = step | {"last_action": torch.zeros_like(action) if last is None else last}
        self._last_action = action
        self._write(step)
        if self._row <= self._length:
            return None
        full, self._row = self._rollout, 0
        self._write(step)
        return full

    def _write(self, step: Step) -> None:
        names = [name for name in _COLUMNS if name in step and name != "state"]
        if self._row == 0:
            rows = self._length + 1
            empty = {name: step[name].new_empty(rows, *step[name].shape) for name in names}
            self._rollout = Rollout(*self._source, [], state=step["state"], **empty)
        for name in names:
            getattr(self._rollout, name)[self._row] = step[name]
        if "views" in step:
            self._rollout.views.append(step["views"])
        self._row += 1


class Group:
    """Gathers the rollouts of one group of actors, which has a world for each of the cities."""

    def __init__(self, name: str, worlds: int, length: int) -> None:
        self._buffers = [RolloutBuffer(length, pathway, name) for pathway in range(-worlds, 0)]
        self.waiting: deque[list[Rollout]] = deque()
        self.taken = 0

    def add(self, steps: Sequence[Step]) -> None:
        """Take the next step of every world."""
        added = [each.add(step) for each, step in zip(self._buffers, steps, strict=True)]
        if rollouts := [rollout for rollout in added if rollout]:
            self.waiting.append(rollouts)

    def take(self) -> list[Rollout]:
        """The oldest rollout of each world."""
        self.taken += 1
        return self.waiting.popleft()
