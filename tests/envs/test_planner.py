import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from citynav.agents.baselines import Heuristic, Oracle
from citynav.envs.planner import HopCounts, Planner, action_costs
from citynav.envs.simulation import Simulation
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import TURN_BINS, Poses, WorldSettings, ahead, street_exits


@pytest.mark.parametrize(("goal", "offset_deg"), [(0, 0.0), (77, 9.9), (150, 22.0)])
@pytest.mark.parametrize("forward", ["central", "nearest"])
def test_plans_match_a_plain_search_over_poses(town, goal, offset_deg, forward):
    graph, exits = town.graph, street_exits(town.graph, forward)
    poses = [(node, facing) for node in range(len(graph)) for facing in range(16)]
    after = {
        (node, facing): [
            (ahead(exits, node, offset_deg + 22.5 * facing), facing),
            *((node, (facing + turn) % 16) for turn in TURN_BINS[1:]),
        ]
        for node, facing in poses
    }
    arrived = [pose for pose in poses if graph.distances_m(graph.xy_m[goal])[pose[0]] <= 100]
    fewest = nx.multi_source_dijkstra_path_length(nx.DiGraph(after).reverse(), arrived)

    planner = Planner(graph, TaskSettings(forward=forward), slots=1)
    planner.plan(0, goal, offset_deg + 45)
    poses = [pose for pose in poses if fewest[pose]]
    node, facing = np.array(poses).T
    bearing_deg = offset_deg + 22.5 * facing
    costs_to_go = action_costs(planner.turn_costs(np.zeros((len(node), 1), int), node, bearing_deg))
    for pose, deg, cost_to_go in zip(poses, bearing_deg, costs_to_go[:, 0], strict=True):
        assert planner.actions_left(0, pose[0], deg) == fewest[pose]
        wasted = [np.inf if to == pose else 1 + fewest[to] - fewest[pose] for to in after[pose]]
        assert cost_to_go.tolist() == wasted


def test_a_goal_out_of_reach_makes_every_action_as_good(make_graph):
    planner = Planner(make_graph([(0, 0), (10, 0), (500, 0)], [(0, 1)]), TaskSettings(), slots=1)
    costs_to_go = planner.follow(np.array([0]), np.array([90.0]), np.array([True]), np.array([2]))
    assert action_costs(costs_to_go).tolist() == [[0] * 5]


def test_the_oracle_arrives_exactly_when_planned(town):
    now = Simulation(town, WorldSettings(agents=20), TaskSettings(), seed=0)
    oracle, planner = (
        Oracle(town.graph, TaskSettings(), 20),
        Planner(town.graph, TaskSettings(), 20),
    )
    planner.follow(*now.poses[:3], now.task_step.goal_node)
    planned = [
        planner.actions_left(i, now.poses.node[i], now.poses.bearing_deg[i]) for i in range(20)
    ]
    paid = []
    for _ in range(max(planned)):
        now.step(oracle.act(now.poses, now.task_step.goal_node))
        paid.append(now.task_step.goal_reward > 0)
    assert (np.argmax(paid, axis=0) + 1).tolist() == planned


def test_the_heuristic_turns_when_blocked_and_mostly_at_junctions(make_graph):
    graph = make_graph([(0, 0), (0, 10), (0, 20), (10, 10)], [(0, 1), (1, 2), (1, 3)])
    heuristic = Heuristic(graph, seed=0)

    def turning(node):
        return (
            heuristic.act(Poses(np.full(4000, node), np.zeros(4000), None, None, None)) != 0
        ).mean()

    assert (turning(0), turning(1), turning(2)) == (0, pytest.approx(0.95, abs=0.015), 1)


@given(st.lists(st.tuples(st.integers(0, 24), st.integers(0, 24)), min_size=1, max_size=45))
def test_hops_are_networkxs_in_any_graph(make_graph, links):
    graph = make_graph([(node, 0) for node in range(25)], links)
    counts = HopCounts(graph)
    for source, reached in nx.all_pairs_shortest_path_length(graph.to_networkx()):
        wanted = [reached.get(target, -1) for target in range(25)]
        assert [counts.between(source, target) for target in range(25)] == wanted
        assert counts.from_node(source).tolist() == wanted


def test_the_search_across_manhattan_is_exact(manhattan):
    counts, rng = HopCounts(manhattan), np.random.default_rng(0)
    for source, *targets in rng.integers(len(manhattan), size=(10, 30)).tolist():
        found = [counts.between(source, target) for target in targets]
        assert found == counts.from_node(source)[targets].tolist()
