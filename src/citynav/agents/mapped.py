"""The mapped agent, a baseline that localises itself and plans on the street graph."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from citynav.agents.actor import Policy
from citynav.agents.devices import upload
from citynav.agents.weights import Weights, city_records_of
from citynav.city.graph import StreetGraph
from citynav.city.integrity import check_graph
from citynav.city.store import City
from citynav.envs.goals import goal_code
from citynav.envs.planner import Planner, action_costs
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import BIN_DEG, FORWARD, TURN_BINS, ahead_of_each, street_exits
from citynav.perception.database import PlaceDatabase
from citynav.perception.features import BEARINGS, DESCRIPTOR_SIZE, CityFeatures
from citynav.perception.localisation import BEARING_BIN_DEG, BEARING_BINS, Belief, GraphFilter
from citynav.perception.retrieval import Clusters

_SKETCH_SIZE, _CHUNK_NODES = 8, 4096
_GRAPH_FIELDS = ("lat_deg", "lng_deg", "heading_deg", "edges", "altitude_m")
_OWN_FIELDS = ("table", "code_projection", "code_sketches", "seen")
# The dtype and the rank of the table, of the three parts of the clusters, and of the codes.
_KINDS = [(np.int8, 4), (np.float32, 2), *[(np.int64, 1)] * 2, *[(np.float64, 2)] * 2]
_VOTERS = 32  # the likeliest poses, over which costs to go are averaged
_BLOCKED_COST = 1.5
_UNARRIVED = 0.02  # the likelihood of standing at a goal without being given the next
_RECENT_VIEWS, _SAME_VIEW, _REPEAT_TRUST = 64, 0.97, 0.3
_STILL_VIEW, _CHANGED_VIEW = 0.995, 0.9  # cosines; between them a camera's noise may be the cause
_MOVED_YET_SAME, _BLOCKED_YET_CHANGED = 0.2, 0.1  # likelihoods of the view after a step
_REVISIT_NOISE = 0.3  # added to the costs to go, in actions, for each return to a pose
_NODES_PLANNED_A_STEP = 256
# These are for maps that were not seen all round.
_BLACK_COLUMNS = 0.1  # the share of a view from which it is no evidence
_BLIND_COST, _BLIND_DOUBT_COST = 0.3, 1.0  # of coming to face the unseen: always, and if unsure
_EDGE_COST = 1.5  # of a step whose end depends on an error of one bin in the bearing
_LOST = 0.9  # the probability of being at none of the belief's poses
_LOOK_ROUND = (4, 4, 4, 4, 4, FORWARD, FORWARD)  # far right is 67.5 degrees


@dataclass(frozen=True, eq=False)
class CityMap:
    """All that the agent knows of a city of N nodes and L visits."""

    graph: StreetGraph
    table: np.ndarray  # int8 [L, N, 32, 128], the descriptors of each visit
    clusters: Clusters
    code_projection: np.ndarray  # [K, 8]; a random one keeps the nodes' goal codes apart
    code_sketches: np.ndarray  # [N, 8]
    seen: np.ndarray | None = None  # bool [L, N, 32], unless every pose was seen

    @classmethod
    def of(cls, city: City, task: TaskSettings, features: CityFeatures) -> "CityMap":
        code, nodes = goal_code(city, task), np.arange(len(city.graph))
        projection = np.random.default_rng(0).standard_normal((code.size, _SKETCH_SIZE))
        chunks = np.array_split(nodes, -(-len(nodes) // _CHUNK_NODES))
        sketches = np.concatenate([code.of(chunk) @ projection for chunk in chunks])
        clusters = features.centroids, features.start, features.rows
        seen = None if features.seen is None or features.seen[0].all() else features.seen
        return cls(city.graph, features.table, clusters, projection, sketches, seen)

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "CityMap":
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        ids = np.arange(len(arrays["lat_deg"])).astype(str)
        graph = StreetGraph(ids, **{name: arrays[name] for name in _GRAPH_FIELDS if name in arrays})
        clusters = arrays["centroids"], arrays["start"], arrays["rows"]
        codes = arrays["code_projection"], arrays["code_sketches"]
        found = cls(graph, arrays["table"], clusters, *codes, arrays.get("seen"))
        found._check()
        return found

    def tensors(self) -> dict[str, Tensor]:
        arrays = {name: getattr(self.graph, name) for name in _GRAPH_FIELDS}
        arrays |= dict(zip(("centroids", "start", "rows"), self.clusters, strict=True))
        arrays |= {name: getattr(self, name) for name in _OWN_FIELDS}
        return {name: torch.tensor(array) for name, array in arrays.items() if array is not None}

    def database(self) -> PlaceDatabase:
        return PlaceDatabase.of_nodes(self.graph.xy_m, self.table, self.clusters)

    def goal_node(self, code: np.ndarray) -> int:
        """The node that a goal `code` `[K]` describes."""
        return int(abs(self.code_sketches - code @ self.code_projection).sum(axis=1).argmin())

    def _check(self) -> None:
        """Raise unless the arrays fit together, since compiled code does not check indices."""
        check_graph(self.graph)
        nodes, (centroids, start, rows) = len(self.graph), self.clusters
        codes = self.code_projection, self.code_sketches
        kinds = [(each.dtype, each.ndim) for each in (self.table, *self.clusters, *codes)]
        if kinds != _KINDS or not len(rows) or start[0] or (np.diff(start) < 0).any():
            raise ValueError("the parts of its map do not fit together")
        shapes = self.table.shape[1:], centroids.shape, self.code_sketches.shape
        wanted = (
            (nodes, BEARINGS, DESCRIPTOR_SIZE),
            (len(start) - 1, DESCRIPTOR_SIZE),
            (nodes, self.code_projection.shape[1]),
        )
        counted = (start, len(rows) + 1), (rows, self.table[..., 0].size)
        seen = self.seen
        if seen is not None and (
            (seen.shape, seen.dtype) != (self.table.shape[:3], bool) or not seen.any()
        ):
            raise ValueError("the poses that were seen do not fit its map")
        if shapes != wanted or any(((each < 0) | (each >= end)).any() for each, end in counted):
            raise ValueError("the parts of its map do not fit together")


class MappedPolicy(Policy):
    """Localises by a Bayes filter, and takes the action with the least expected cost to go.

    Costs to go are relative: they count the actions that a choice wastes, compared with the best.
    """

    _goal_code: np.ndarray  # [B, K], of the step before

    def __init__(
        self, weights: Weights, device: torch.device, seed: int, pathway: int = -1
    ) -> None:
        super().__init__(weights, pathway)
        city_records = city_records_of(weights)
        self._map = CityMap.from_tensors(weights.under(f"maps.{pathway % len(city_records)}."))
        self._task = city_records[pathway].task
        self._descriptor, self._device = weights.build_descriptor().to(device), device
        self._rng, graph = np.random.default_rng(seed), self._map.graph
        node, facing = np.divmod(np.arange(len(graph) * BEARING_BINS), BEARING_BINS)
        exits = street_exits(graph, self._task.forward)
        self._ahead = ahead_of_each(exits, node, facing * BEARING_BIN_DEG).reshape(len(graph), -1)
        self.localiser = GraphFilter(self._map.database(), graph.xy_m, self._ahead)
        if (seen := self._map.seen) is not None:
            both = np.stack([seen, seen & np.roll(seen, -1, axis=2)], axis=-1)
            self._is_seen = both.max(axis=0).reshape(self._ahead.shape)
        self._action = np.zeros(0, np.int64)

    @torch.no_grad()
    def choose(
        self, views: np.ndarray, goal: np.ndarray, reward: np.ndarray, first: np.ndarray
    ) -> np.ndarray:
        self.check(views, goal, reward)
        descriptors = self._descriptor(upload(views, self._device)).cpu().numpy()
        shown: np.ndarray | bool = True
        if self._map.seen is not None:
            shown = (views.max(axis=(1, 3)) == 0).mean(axis=1) < _BLACK_COLUMNS
        if len(first) != len(self._action):
            self._start(descriptors, goal)
        belief = self._locate(descriptors, first, shown)
        is_new = first | (goal != self._goal_code).any(axis=1)
        self._goal_code = goal.copy()
        self._plan(belief, is_new)
        xy_m = self._map.graph.xy_m
        to_goal_m = np.linalg.norm(xy_m[belief.node] - xy_m[self._planner.goal_node, None], axis=-1)
        self.localiser.weigh(np.where(to_goal_m <= self._task.goal_radius_m, _UNARRIVED, 1.0))
        # An agent that keeps coming back to one pose is wrong about it, and must try other things.
        noise = self._rng.gumbel(size=(len(first), len(TURN_BINS)))
        noise *= _REVISIT_NOISE * self._revisits(belief, is_new)[:, None]
        self._action = (self._expected_costs(belief) - noise).argmin(axis=1)
        if self._map.seen is not None:
            self._look_round(belief, first)
        return self._action.copy()

    def _start(self, descriptors: np.ndarray, goal: np.ndarray) -> None:
        agents = len(goal)
        self.localiser.reset(agents)
        self._planner = Planner(self._map.graph, self._task, agents)
        self._action, self._goal_code = np.zeros(agents, np.int64), np.full(goal.shape, np.nan)
        self._recent = np.zeros((agents, _RECENT_VIEWS, descriptors.shape[1]), np.float32)
        self._plan_age, self._lost_steps = np.zeros((2, agents), np.int64)
        self._pose_counts: list[Counter[tuple[int, int]]] = [Counter() for _ in range(agents)]

    def _locate(
        self, descriptors: np.ndarray, first: np.ndarray, shown: np.ndarray | bool
    ) -> Belief:
        self.localiser.forget(first)
        self._recent[first] = 0
        self._weigh_step(descriptors, (self._action == FORWARD) & shown & ~first)
        repeats = (self._recent @ descriptors[..., None]).max(axis=(1, 2)) > _SAME_VIEW
        self._recent = np.concatenate([self._recent[:, 1:], descriptors[:, None]], axis=1)
        moved = self._action == FORWARD, TURN_BINS[self._action] * BIN_DEG
        trust = np.where(repeats, _REPEAT_TRUST, 1.0) * shown
        return self.localiser.update(*moved, descriptors, trust)

    def _weigh_step(self, descriptors: np.ndarray, stepped: np.ndarray) -> None:
        """Update the belief by whether the view changed, which it does not on a blocked step."""
        belief = self.localiser.belief
        blocked = self._ahead[belief.node, belief.bearing_bin] == belief.node
        cosine = (self._recent[:, -1] * descriptors).sum(axis=1, keepdims=True)
        is_odd = stepped[:, None] & np.where(blocked, cosine < _CHANGED_VIEW, cosine > _STILL_VIEW)
        unlikely = np.where(blocked, _BLOCKED_YET_CHANGED, _MOVED_YET_SAME)
        self.localiser.weigh(np.where(is_odd, unlikely, 1.0))

    def _look_round(self, belief: Belief, first: np.ndarray) -> None:
        """Make lost agents turn before they go on, since they may be facing what no camera saw."""
        lost = belief.elsewhere > _LOST
        self._lost_steps[first | ~lost] = 0
        self._action[lost] = np.take(_LOOK_ROUND, self._lost_steps[lost], mode="wrap")
        self._lost_steps += lost

    def _plan(self, belief: Belief, is_new: np.ndarray) -> None:
        """Plan for new goals. A plan holds for 16 bearings, so redo it if the belief leaves them.

        A larger city replans less often, which bounds the mean cost of a step.
        """
        offset_deg, self._plan_age = belief.bearing_deg[:, 0] % BIN_DEG, self._plan_age + 1
        affordable = self._plan_age * _NODES_PLANNED_A_STEP >= len(self._map.graph)
        outdated = offset_deg != self._planner.offset_deg
        for agent in np.flatnonzero(is_new | (affordable & outdated)).tolist():
            goal_node = self._planner.goal_node[agent]
            if is_new[agent]:
                goal_node = self._map.goal_node(self._goal_code[agent])
            self._planner.plan(agent, goal_node, offset_deg[agent])
            self._plan_age[agent] = 0

    def _revisits(self, belief: Belief, is_new: np.ndarray) -> np.ndarray:
        """How often each agent has been at its likeliest pose before, on the way to this goal."""
        sectors = (belief.bearing_deg[:, 0] // BIN_DEG).astype(int).tolist()
        returns = np.zeros(len(is_new))
        for agent, pose in enumerate(zip(belief.node[:, 0].tolist(), sectors, strict=True)):
            if is_new[agent]:
                self._pose_counts[agent].clear()
            returns[agent] = self._pose_counts[agent][pose]
            self._pose_counts[agent][pose] += 1
        return returns.clip(max=4)

    def _expected_costs(self, belief: Belief) -> np.ndarray:
        """Actions lost by each action, `[B, 5]`, averaged over the likeliest poses."""
        node, bearing_deg = belief.node[:, :_VOTERS], belief.bearing_deg[:, :_VOTERS]
        slots = np.arange(len(node)).repeat(_VOTERS)[:, None]
        costs_to_go = action_costs(
            self._planner.turn_costs(slots, node.ravel(), bearing_deg.ravel())
        )
        costs_to_go = np.nan_to_num(costs_to_go, posinf=_BLOCKED_COST).reshape(*node.shape, -1)
        weight = belief.probability[:, :_VOTERS, None]
        if self._map.seen is not None:
            costs_to_go = costs_to_go + self._blind_costs(belief)
        return (weight * costs_to_go).sum(axis=1) / weight.sum(axis=1)

    def _blind_costs(self, belief: Belief) -> np.ndarray:
        """The extra cost `[B, voters, 5]` of actions that lead to poses which no camera saw."""
        node, facing = belief.node[:, :_VOTERS, None], belief.bearing_bin[:, :_VOTERS, None]
        reached = np.where(TURN_BINS == 0, self._ahead[node, facing], node)
        turned = (facing + TURN_BINS * round(BIN_DEG / BEARING_BIN_DEG)) % BEARING_BINS
        doubt = 1 - (belief.probability * (belief.node == belief.node[:, :1])).sum(axis=1)
        cost_to_go = _BLIND_COST + _BLIND_DOUBT_COST * doubt
        left, right = (self._ahead[node, (facing + off) % BEARING_BINS] for off in (-1, 1))
        on_edge = (left != right) & (TURN_BINS == 0)
        blind = ~self._is_seen[reached, turned]
        return blind * (cost_to_go[:, None, None] + _EDGE_COST * on_edge)
