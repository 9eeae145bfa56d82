"""Many trips to one goal, with the value that the agent put on each step."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from citynav.agents.network import Outputs
from citynav.envs.simulation import AnySimulation
from citynav.evaluation.policies import PolicyFactory

Watched = Callable[[Callable[[Outputs], object]], PolicyFactory]
"""Makes a trained policy that shows its outputs to the function given."""


class Trip(NamedTuple):
    node: np.ndarray  # [T + 1], from the start to where it ended
    value: np.ndarray  # [T], or empty for a policy that has no values
    goal_node: int
    arrived: bool


def first_trips(now: AnySimulation, watched: Watched, seed: int) -> list[Trip]:
    """Each agent's way from where it stands until it arrives or its time is up."""
    values: list[np.ndarray] = []
    agents, goal_node = len(now.poses.node), now.task_step.goal_node
    choose = watched(lambda outputs: values.append(outputs.value[0].numpy(force=True)))(
        agents, seed
    )
    nodes, steps = [now.poses.node], np.zeros(agents, np.int64)
    going, arrived = np.ones(agents, bool), np.zeros(agents, bool)
    while going.any():
        now.step(choose(now))
        nodes.append(now.poses.node)
        steps += going
        arrived |= going & ((now.task_step.goal_reward > 0) | now.task_step.terminal)
        going &= ~(arrived | now.poses.last)
    node = np.stack(nodes, axis=1)
    value = np.stack(values, axis=1) if values else np.zeros((agents, 0))
    return [
        Trip(node[i, : end + 1], value[i, :end], goal_node[i], arrived[i])
        for i, end in enumerate(steps)
    ]
