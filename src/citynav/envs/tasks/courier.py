"""The courier task: goals and rewards for agents that something else moves."""

from functools import cached_property

import numpy as np

from citynav.envs.planner import HopCounts
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.tasks.task import Task, TaskStep
from citynav.envs.world import Poses


class CourierTask(Task):
    """The paper's task. Each goal pays the length of the way to it, and is followed by another."""

    def reset(self) -> None:
        agents, share = self.agents, self.settings.coin_share
        coins_seed = stream_seed(self._seed, Stream.COINS)
        self._coins = Coins(len(self.city.graph), agents, share, coins_seed) if share else None
        self._goal = np.zeros(agents, np.int64)
        self._goal_code = np.array(self.encode_goals(self._goal), np.float32)
        self._worth, self._closest_m = np.zeros(agents, np.float32), np.zeros(agents)

    def step(self, poses: Poses) -> TaskStep:
        """Pay for reaching `poses`, then give a goal to each agent that has arrived or is new."""
        radius_m, early_m = self.settings.goal_radius_m, self.settings.early_reward_radius_m
        distance_m = np.linalg.norm(poses.xy_m - self.city.graph.xy_m[self._goal], axis=1)
        arrived = ~poses.first & (distance_m <= radius_m)
        goal_reward = self._worth * arrived

        # Paying only for a new closest approach also pays each node at most once.
        early = ~poses.first & ~arrived & (distance_m < np.minimum(self._closest_m, early_m))
        reward = goal_reward.copy()
        reward[early] = self._worth[early] * (early_m - distance_m[early]) / (early_m - radius_m)
        self._closest_m = np.fmin(self._closest_m, distance_m)
        if self._coins:
            reward[self._coins.collect(poses)] += self.settings.coin_reward

        needy = np.flatnonzero(poses.first | arrived)
        if len(needy):
            for agent in needy.tolist():
                self._assign_goal(agent, poses.node[agent])
            self._goal_code[needy] = self.encode_goals(self._goal[needy])
        never = np.zeros_like(arrived)
        return TaskStep(self._goal.copy(), self._goal_code.copy(), reward, goal_reward, never)

    @cached_property
    def _hop_counts(self) -> HopCounts:
        return HopCounts(self.city.graph)

    def _seed_alone(self, agent: int, seed: int) -> None:
        super()._seed_alone(agent, seed)
        if self._coins:
            self._coins.rngs[agent] = np.random.default_rng(stream_seed(seed, Stream.COINS))

    def _assign_goal(self, agent: int, node: int) -> None:
        graph, goal = self.city.graph, self.draw_goal(agent, node)
        self._goal[agent], self._worth[agent] = goal, self._hop_counts.between(node, goal)
        [self._closest_m[agent]] = graph.distances_m(graph.xy_m[node], np.array([goal]))


class Coins:
    """Each agent has its own, strewn again for every episode on a `share` of the nodes."""

    def __init__(self, nodes: int, agents: int, share: float, seed: int) -> None:
        self._nodes, self.count = nodes, round(share * nodes)
        self.rngs = [np.random.default_rng(seed)] * agents
        self.lying = np.zeros((agents, nodes), bool)

    def collect(self, poses: Poses) -> np.ndarray:
        """Bool `[B]`: who has just picked one up. The coin under a new agent is lost."""
        for agent in np.flatnonzero(poses.first):
            self.lying[agent] = self.rngs[agent].permutation(self._nodes) < self.count
        under = np.arange(len(poses.node)), poses.node
        found = self.lying[under] & ~poses.first
        self.lying[under] = False
        return found
