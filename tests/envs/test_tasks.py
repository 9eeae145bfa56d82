import math

import networkx as nx
import numpy as np
import pytest

from citynav.envs.goals import CodeSettings, Curriculum, goal_code, start_nodes
from citynav.envs.simulation import Simulation
from citynav.envs.tasks import CourierTask, TaskRunner, TaskSettings
from citynav.envs.world import Poses, WorldSettings
from citynav.errors import CitynavError


def at(city, nodes, first=False):
    nodes = np.atleast_1d(nodes)
    return Poses(
        nodes,
        np.zeros(len(nodes)),
        np.full(len(nodes), first),
        np.zeros(len(nodes), bool),
        city.graph.xy_m[nodes],
    )


def test_a_walk_pays_early_rewards_once_and_then_the_hop_count(make_city):
    city = make_city([(0, 0), (200, 0), (250, 0), (280, 0), (310, 0), (400, 0)])
    tasks = (CourierTask(city, TaskSettings(), 1, seed) for seed in range(99))
    task = next(task for task in tasks if task.step(at(city, 0, first=True)).goal_node == 5)
    walk = [task.step(at(city, node)) for node in (1, 2, 2, 1, 2, 3, 4)]
    np.testing.assert_allclose([s.reward[0] for s in walk], [0, 2.5, 0, 0, 0, 4, 5], atol=1e-4)
    assert [s.goal_reward[0] for s in walk] == [0, 0, 0, 0, 0, 0, 5]
    assert walk[-1].goal_node[0] in (0, 1)


def test_random_walks_are_paid_as_the_paper_says(town):
    graph, streets = town.graph, town.graph.to_networkx()
    now = Simulation(town, WorldSettings(agents=16, episode_steps=300), TaskSettings(), seed=1)
    rng, trips, arrivals = np.random.default_rng(0), {}, 0
    for _ in range(700):
        for agent, node in enumerate(now.poses.node):
            reward = goal_reward = 0
            if not now.poses.first[agent]:
                goal, worth, seen = trips[agent]
                distance_m = math.dist(graph.xy_m[node], graph.xy_m[goal])
                if node not in seen and distance_m < min(seen.values()):
                    reward = worth * np.clip((200 - distance_m) / 100, 0, 1)
                goal_reward = worth * (distance_m <= 100)
                seen[node] = distance_m
            assert now.task_step.reward[agent] == pytest.approx(reward, abs=1e-4)
            assert now.task_step.goal_reward[agent] == goal_reward
            if now.poses.first[agent] or goal_reward:
                arrivals += goal_reward > 0
                goal = now.task_step.goal_node[agent]
                distance_m = math.dist(graph.xy_m[node], graph.xy_m[goal])
                assert distance_m > 100
                trips[agent] = (
                    goal,
                    nx.shortest_path_length(streets, node, goal),
                    {node: distance_m},
                )
            assert now.task_step.goal_node[agent] == trips[agent][0]
        now.step(rng.choice(5, 16, p=[0.8, 0.05, 0.05, 0.05, 0.05]))
    assert arrivals > 5


def test_the_goal_code_is_the_papers_softmax(town):
    landmarks = town.graph.frame.to_xy_m(*town.landmarks.T)
    shares = np.array([math.exp(-0.002 * math.dist(town.graph.xy_m[7], xy)) for xy in landmarks])
    np.testing.assert_allclose(
        goal_code(town, CodeSettings()).of(np.array([7]))[0], shares / shares.sum(), 1e-6
    )


def test_a_coin_pays_once_an_episode_and_is_no_goal_reward(make_city):
    city = make_city([(10 * i, 0) for i in range(40)] + [(9000, 0)])
    settings = TaskSettings(coin_share=0.25, coin_reward=2, early_reward_radius_m=0)
    task, finds = CourierTask(city, settings, 1, 0, only_goal=40), []
    for _ in range(2):
        task.step(at(city, 0, first=True))
        walk = [task.step(at(city, node)) for node in [*range(40), *range(40)]]
        rewards = np.array([step.reward[0] for step in walk])
        assert set(rewards) == {0, 2} and 8 <= np.count_nonzero(rewards) <= 10
        assert not rewards[40:].any() and not any(step.goal_reward for step in walk)
        finds.append(rewards.tolist())
    assert finds[0] != finds[1]


def test_the_curriculum_holds_then_grows_then_lets_go():
    curriculum = Curriculum(phase1_steps=100, phase2_steps=200)
    ranges_m = [curriculum.goal_range_m(steps, 2500) for steps in (0, 100, 200, 300)]
    assert ranges_m == [500, 500, 1500, math.inf]


def test_other_actors_steps_bring_the_curriculum_on_and_never_back(make_city):
    city = make_city([(50 * node, 0) for node in range(40)])
    task = TaskRunner(city, TaskSettings(), 50, 0, Curriculum(phase1_steps=10_000))
    node, first = np.zeros(50, np.int64), np.ones(50, bool)
    poses = Poses(node, np.zeros(50), first, ~first, city.graph.xy_m[node])
    furthest = []
    for steps in (9000, 10_000, 0):
        task.catch_up(steps)
        furthest.append(task.step(poses).goal_node.max())
    assert furthest[0] <= 10 < 30 < min(furthest[1:])


def test_goals_follow_the_curriculum_in_agent_steps(make_city):
    city = make_city([(10 * i, 0) for i in range(201)])
    curriculum = Curriculum(phase1_steps=800, phase2_steps=800)
    task = TaskRunner(city, TaskSettings(), 400, 0, curriculum, start_step=400)
    farthest = [task.step(at(city, [0] * 400, first=True)).goal_node.max() for _ in range(4)]
    np.testing.assert_allclose(farthest, [50, 50, 125, 200], atol=2)


def test_goals_and_starts_keep_to_pieces_that_can_be_played(make_city):
    xy_m = [(0, 0), (300, 0), (0, 900), (300, 900), (0, 500), (50, 500), (999, 999)]
    city = make_city(xy_m, [(0, 1), (2, 3), (4, 5)])
    assert start_nodes(city, TaskSettings()).tolist() == [0, 1, 2, 3]
    task = CourierTask(city, TaskSettings(), 4, 0, Curriculum(start_range_m=1, phase1_steps=9))
    assert task.step(at(city, [0, 1, 2, 3], first=True)).goal_node.tolist() == [1, 0, 3, 2]


def test_a_city_too_small_says_what_to_change(make_city):
    with pytest.raises(CitynavError, match=r"too small.*task\.goal_radius_m"):
        start_nodes(make_city([(0, 0), (150, 0)]), TaskSettings())


@pytest.mark.parametrize(
    ("range_m", "goals"), [(1, {3}), (260, {3, 4, 5}), (1e6, set(range(3, 20)))]
)
def test_a_large_city_draws_evenly_from_the_same_goals(make_city, monkeypatch, range_m, goals):
    monkeypatch.setattr("citynav.envs.tasks._LARGE_CITY_NODES", 8)
    monkeypatch.setattr("citynav.envs.tasks._CANDIDATES", 8)
    links = [(node, node + 1) for node in range(29) if node != 19]
    city = make_city([(49 * node, 0) for node in range(30)], links)
    task = CourierTask(
        city, TaskSettings(), 1, 0, Curriculum(start_range_m=range_m, phase1_steps=9)
    )
    drawn, counts = np.unique([task.draw_goal(0, 0) for _ in range(3000)], return_counts=True)
    assert set(drawn) == goals and counts.max() < 1.5 * counts.min()
