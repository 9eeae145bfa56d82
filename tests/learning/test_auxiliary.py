"""Shaped rewards and the auxiliary losses' labels, which come from the agents' poses alone."""

from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
import torch

from citynav.envs.goals import NO_GOAL, GoalSettings, held_out_nodes
from citynav.learning.auxiliary import RewardShaping, ShapingSettings, _next_move, _sectors
from citynav.learning.rollouts import _COLUMNS, Rollout

# A street in the shape of a U, whose ends are 20 m apart and 12 links from each other.
U_M = [(0, 50 - 10 * i) for i in range(6)] + [(10, 0)] + [(20, 10 * i) for i in range(6)]
NEAR = GoalSettings(goal_radius_m=19)  # the near end is only just outside it


def walk(city, nodes, goal, starts=()):
    """Of `nodes` `[T + 1]` or `[T + 1, B]`, with new episodes at the rows `starts`."""
    node = torch.tensor(np.array(nodes)).reshape(len(nodes), -1)
    first = torch.zeros_like(node, dtype=torch.bool)
    first[list(starts)] = True
    empty = Rollout(-1, "", [], **dict.fromkeys(_COLUMNS))
    xy_m = torch.tensor(city.graph.xy_m)[node]
    empty = replace(empty, terminal=torch.zeros_like(first), goal_reward=0.0 * node)
    return replace(empty, node=node, xy_m=xy_m, first=first, goal_node=torch.full_like(node, goal))


def rewards(shaping, rollout):
    shaping.learn(rollout)
    return shaping.shaped(rollout, 0.9)[0][:, 0].tolist()


def test_a_detour_pays_only_once_somebody_has_taken_it(make_city):
    city = make_city(U_M)
    learned, straight = (
        RewardShaping(city, NEAR, ShapingSettings(distance=each, idle_cost=0.5))
        for each in ("learned", "straight")
    )
    away = walk(city, [1, 2, 2, 1], goal=12)
    assert rewards(learned, away) == [-2, -1.5, 0]
    for shaping in (learned, straight):
        shaping.learn(walk(city, range(13), goal=0))
    assert rewards(learned, away) == [0, -1.5, -2]
    gain = (np.hypot(20, 20) - np.hypot(20, 10)) / 10
    assert rewards(straight, away) == pytest.approx([-1 - gain, -1.5, gain - 1], abs=1e-3)


def test_a_new_episode_is_no_move_and_no_goal_costs_nothing(make_city):
    city = make_city(U_M)
    shaping = RewardShaping(city, NEAR, ShapingSettings())
    before = shaping.moves.clone()
    shaping.learn(walk(city, [0, 12], goal=12, starts=[1]))
    assert torch.equal(shaping.moves, before)
    assert rewards(shaping, walk(city, [3, 3, 4], goal=NO_GOAL)) == [0, 0]


def test_only_an_arrival_ends_the_costs(make_city):
    shaping = RewardShaping(city := make_city(U_M), NEAR, ShapingSettings())
    trips = walk(city, [[10, 3, 3], [11, 3, 3]], goal=12)
    trips.goal_node[1, :2] = 5  # after an arrival, and for no reason
    trips.terminal[1, 2] = True
    reward, discount = shaping.shaped(trips, 0.9)
    assert reward[0, 1:].tolist() == pytest.approx([-1.5, -1.5 - 15])
    assert discount[0].tolist() == pytest.approx([0, 0.9, 0.9])


@pytest.mark.parametrize("most_goals", [200, 50])
def test_random_walks_teach_the_lengths_of_the_shortest_paths(town, monkeypatch, most_goals):
    monkeypatch.setattr("citynav.learning.auxiliary._MOST_ESTIMATES", 200 * most_goals)
    shaping = RewardShaping(town, GoalSettings(goal_radius_m=30), ShapingSettings())
    assert most_goals / 2 < shaping.moves.shape[1] <= most_goals
    reached = (shaping.moves == 0).numpy()
    streets, rng, nodes = town.graph.to_networkx(), np.random.default_rng(0), [range(200)]
    for _ in range(40):
        nodes = nodes[-1:]
        while len(nodes) <= 10:
            nodes.append([rng.choice(list(streets[node])) for node in nodes[-1]])
        shaping.learn(walk(town, nodes, goal=0))
    for column in range(0, shaping.moves.shape[1], 7):
        hops = nx.multi_source_dijkstra_path_length(
            streets, set(np.flatnonzero(reached[:, column]).tolist()), weight=lambda *_: 1
        )
        assert shaping.moves[:, column].tolist() == [hops[node] for node in range(200)]


def test_no_distance_is_learned_to_a_goal_that_is_held_out(town):
    task = GoalSettings(goal_radius_m=1, held_out="fine")
    is_goal = (RewardShaping(town, task, ShapingSettings()).moves == 0).any(dim=1).numpy()
    assert np.array_equal(is_goal, ~held_out_nodes(town.graph, "fine"))


def test_the_next_move_is_that_of_the_same_episode(make_city):
    step, will_move = _next_move(walk(make_city(U_M), [0, 0, 1, 1, 1, 7, 7, 8, 8], 12, starts=[5]))
    assert will_move[:, 0].tolist() == [True, True, False, False, False, True, True, False]
    assert step[will_move].tolist() == [1, 1, 6, 6]


def test_an_angle_is_shared_between_its_two_sectors():
    shares = _sectors(torch.tensor([45.0, -5.625, 365.625]))
    assert shares.sum(dim=1).tolist() == [1, 1, 1]
    assert (shares[0, 2], shares[1, 15], shares[1, 0], shares[2, 1]) == (1, 0.25, 0.75, 0.25)
