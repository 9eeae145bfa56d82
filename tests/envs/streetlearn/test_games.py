"""The instruction games, and the oracle of every game."""

import copy
import pickle

import gymnasium
import networkx as nx
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence

from citynav import CitynavError
from citynav.city.geodesy import bearing_deg, wrap_deg
from citynav.city.graph import cut_around, middle_node
from citynav.city.places import place_landmarks
from citynav.city.projection import ViewSettings
from citynav.city.store import open_city, write_city
from citynav.envs.streetlearn.gym import spaces_of
from citynav.envs.streetlearn.instructions import INSTRUCTION_GAMES
from citynav.importers.osm.streets import read_streets
from citynav.importers.source import Reading

GOAL, INCREMENTAL, STEP_BY_STEP = INSTRUCTION_GAMES
STREET = [(10 * i, 0) for i in range(21)]


def make(city, game, observations=("instructions",), **options):
    if game in INSTRUCTION_GAMES and "instruction_file" not in options:
        options.setdefault("route_count", 20)
    options |= {"city": city.path, "game": game, "observations": observations}
    return gymnasium.make("citynav/StreetLearn-v0", **options).unwrapped


def play(env, seed=0, action=None):
    """Each step's observation, reward, terminated, truncated and info; by default the oracle's."""
    env.reset(seed=seed)
    steps = []
    while not steps or not any(steps[-1][2:4]):
        steps.append(env.step(env.oracle_action() if action is None else action))
    return steps


def said(observation):
    return observation["instructions"].tobytes().decode()


@pytest.fixture
def file_of(tmp_path):
    """Writes routes of ids that all face east. One of n rows is said to be 10 n² m long."""

    def write(*routes):
        rows = (
            f"{n}\t{i}\t0\t0\t90\t{10 * len(route) ** 2}\t{pano}\tfrom {pano}\n"
            for n, route in enumerate(routes)
            for i, pano in enumerate(route)
        )
        (tmp_path / "routes.tsv").write_text("".join(rows))
        return tmp_path / "routes.tsv"

    return write


@pytest.mark.parametrize(
    ("game", "at_waypoint", "cone"),
    [(GOAL, 0, 0), (INCREMENTAL, 0.5, 0.49), (STEP_BY_STEP, 0.49, 0.49)],
)
def test_rewards_along_a_street(make_city, file_of, game, at_waypoint, cone):
    steps = play(
        make(make_city(STREET), game, instruction_file=file_of(["p0", "p7", "p14"])), action=0
    )
    approach = cone * np.array([0, 0, 0, 0.2, 0.4, 0.6, 0.8])
    expected = np.append(approach[1:], approach)
    expected[[5, 12]] += at_waypoint, 1  # a waypoint counts from its neighbour
    assert [step[1] for step in steps] == pytest.approx(expected, abs=1e-6)
    assert steps[-1][2:4] == (True, False)
    assert said(steps[4][0]) == ("from p0" if game == STEP_BY_STEP else "from p0|from p7")
    assert said(steps[5][0]) == ("from p7" if game == STEP_BY_STEP else "from p0|from p7")
    assert steps[6][4] == {
        "num_coins": 0,
        "num_coins_left": 0,
        "num_steps_this_goal": 7,
        "current_step": 0 if game == STEP_BY_STEP else 1,
        "current_goal_id": "p14",
        "distance_to_goal": pytest.approx(70),
        "reward_current_goal": 1,
        "current_pano_id": "p7",
    }


def test_waypoints_pay_once_and_in_any_order(make_city, file_of):
    file = file_of(["p5", "p1", "p9", "p15"])
    env = make(make_city(STREET), INCREMENTAL, instruction_file=file, max_reward_per_cone=0)
    assert [step[1] for step in play(env, action=0) if step[1]] == [0.5, 1]
    assert [step[1] for step in play(env) if step[1]] == [0.5, 0.5, 1]


def test_the_oracle_goes_round_a_goal_that_lies_before_a_waypoint(make_city, file_of):
    ring = [*STREET[:9], (80, 30), (40, 30), (0, 30)]
    city = make_city(ring, [(i, (i + 1) % 12) for i in range(12)])
    options = {"instruction_file": file_of(["p0", "p8", "p4"]), "max_reward_per_cone": 0}
    assert [step[1] for step in play(make(city, INCREMENTAL, **options)) if step[1]] == [0.5, 1]


def test_ground_truth_is_the_turn_towards_the_next_node(make_city, file_of):
    city, file = make_city([(0, 0), (0, 0), (0, 10), (0, 20)]), file_of(["p0", "p3"])
    env = make(city, GOAL, ["ground_truth_direction"], instruction_file=file)
    seen, info = env.reset(seed=0)
    assert (seen["ground_truth_direction"], info["next_pano_id"]) == (-90, "p2")
    assert env.step(2)[4]["bearing_to_next_pano"] == pytest.approx(-22.5)


@pytest.mark.parametrize(("game", "shown"), [(GOAL, 3), (STEP_BY_STEP, 2)])
def test_thumbnails_are_views_of_the_last_waypoints(town, file_of, game, shown):
    nodes, view = np.array([0, 40, 80, 120]), ViewSettings(size_px=48, field_of_view_deg=40)
    options = {"view_size_px": 48, "view_field_of_view_deg": 40, "num_instructions": 2}
    file = file_of(town.graph.ids[nodes])
    env = make(town, game, ["thumbnails", "view_image_hwc"], instruction_file=file, **options)
    seen, _ = env.reset(seed=0)
    expected = np.zeros((6, 48, 48, 3), np.uint8)
    expected[:shown] = open_city(town.path, view).views(nodes[1:], np.full(3, 90.0))[:shown]
    np.testing.assert_array_equal(seen["thumbnails"], expected)
    np.testing.assert_array_equal(seen["view_image_hwc"], expected[0])


@pytest.mark.parametrize(("kind", "at_first"), [(1, {1}), (2, {1, 2}), (3, {1})])
def test_the_curriculum_admits_longer_routes_as_steps_pass(make_city, file_of, kind, at_first):
    file = file_of(["p0", "p9"], ["p0", "p5", "p9"], ["p0", "p3", "p6", "p9"])  # 40, 90 and 160 m
    env = make(
        make_city(STREET),
        GOAL,
        instruction_file=file,
        curriculum={"start_range_m": 30, "phase1_steps": 3, "phase2_steps": 6},
        instruction_curriculum_type=kind,
        curriculum_bin_distance=50,
        curriculum_frame_cap=True,
        curriculum_frame_cap_part_1=3,
        episode_steps=9,
    )

    def drawn():
        return {said(env.reset(seed=seed)[0]).count("from") for seed in range(20)}

    assert drawn() == at_first
    assert [len(play(env, action=1)) for _ in range(4)] == [3, 3, 6, 9]
    assert drawn() == {1, 2, 3}


def assert_completed(city, forward):
    env = make(city, INCREMENTAL, forward=forward, max_reward_per_cone=0)
    for seed in range(15):
        steps = play(env, seed)
        assert steps[-1][2]
        assert sum(step[1] for step in steps) == 1 + 0.5 * said(steps[0][0]).count("|")


@pytest.mark.parametrize("forward", ["nearest", "central"])
def test_the_oracle_completes_a_towns_routes(town, forward):
    assert_completed(town, forward)


@pytest.mark.parametrize("source", ["manhattan", "osm/london_st_georges.osm"])
def test_the_oracle_completes_routes_on_real_streets(request, real_data, tmp_path, source):
    if source == "manhattan":
        graph = request.getfixturevalue("manhattan")
    else:
        graph = read_streets(real_data / source, Reading()).graph
    graph = cut_around(graph, middle_node(graph), max_nodes=600)
    blank = np.zeros((len(graph), 4, 8, 3), np.uint8)
    city = write_city(tmp_path / "real", graph, place_landmarks(graph), blank, (4, 8, 3))
    assert_completed(city, "nearest")


@pytest.mark.parametrize("forward", ["nearest", "central"])
def test_the_oracle_finds_every_coin_and_delivers(town, forward):
    options = {"observations": ["yaw"], "forward": forward}
    *_, over, _, info = play(make(town, "exploration_game", coin_share=0.05, **options))[-1]
    assert over and info["num_coins_left"] == 0
    env = make(town, "courier_game", goal_radius_m=20, episode_steps=200, **options)
    assert play(env)[-1][4]["num_successes"] >= 4


def test_the_couriers_info_follows_its_deliveries(town):
    graph, streets = town.graph, town.graph.to_networkx()
    nodes = {name: node for node, name in enumerate(graph.ids)}
    for a, b, link in streets.edges(data=True):
        link["metres"] = np.linalg.norm(graph.xy_m[a] - graph.xy_m[b])
    env = make(town, "courier_game", ["yaw"], goal_radius_m=20, early_reward_radius_m=60)
    seen, info = env.reset(seed=0)
    rng, ratios, goal, visited = np.random.default_rng(0), [], None, set()
    for step in range(400):
        here = nodes[info["current_pano_id"]]
        visited |= {here} if step else set()
        if info["goal_reward"]:
            hops, left = info["goal_reward"], nx.shortest_path_length(streets, here, goal)
            ratios.append(min(1, max(hops - left, 1) / max(len(visited) - left, 1)))
        if goal != (goal := nodes[info["current_goal_id"]]):
            start, since, visited = here, max(step - 1, 0), set()
        distance_m = graph.distances_m(graph.xy_m[goal])
        approaches_m = [distance_m[node] for node in visited if distance_m[node] < 60]
        ahead = nx.shortest_path(streets, here, goal, "metres")[1]
        turn_deg = wrap_deg(bearing_deg(graph.xy_m[ahead] - graph.xy_m[here]) - seen["yaw"])
        assert info == info | {
            "num_coins": round(len(graph) / 2),
            "num_steps_this_goal": step - since,
            "reward_current_goal": nx.shortest_path_length(streets, start, goal),
            "initial_distance_to_goal": pytest.approx(distance_m[start]),
            "min_distance_reached": pytest.approx(min([distance_m[start], *approaches_m])),
            "num_successes": len(ratios),
            "spl": pytest.approx(np.mean([*ratios, 0])),
            "spl_without_last_goal": pytest.approx(np.mean(ratios or [0])),
            "next_pano_id": graph.ids[ahead],
            "bearing_to_next_pano": pytest.approx(turn_deg),
        }
        wanders = step % 100 < 40
        seen, *_, info = env.step(rng.choice([0, 0, 0, 3]) if wanders else env.oracle_action())
    assert min(ratios) < max(ratios) == 1
    assert env.reset()[1]["spl"] == 0


def test_the_courier_is_paid_for_each_coin_that_it_takes(town):
    options = {"coin_reward": 1000, "episode_steps": 60}
    env = make(town, "courier_game", ["yaw"], **options)
    before, steps = env.reset(seed=0)[1]["num_coins_left"], play(env)
    assert sum(step[1] // 1000 for step in steps) == before - steps[-1][4]["num_coins_left"] > 0


def test_the_courier_is_told_how_far_its_goal_was_allowed_to_be(town):
    curriculum = {"start_range_m": 130, "phase1_steps": 3}
    env = make(town, "courier_game", ["yaw"], curriculum=curriculum, episode_steps=5)
    *_, info = play(env, action=1)[-1]
    assert info["initial_distance_to_goal"] <= info["allowed_goal_distance"] == 130
    assert env.reset()[1]["allowed_goal_distance"] == np.inf


COIN, PATH, VISITED = (255, 255, 0), (255, 0, 255), (255, 128, 128)


def marked(observation, colour):
    """The nodes of `STREET` that the map shows in that colour."""
    columns = np.rint(3 + np.arange(21) * 3.9).astype(int)
    return np.flatnonzero((observation["graph_image_hwc"][42, columns] == colour).all(1)).tolist()


def test_the_map_shows_the_coins_that_are_left_and_the_nodes_visited(make_city, file_of):
    options = {"instruction_file": file_of(["p2", "p19"]), "coin_share": 1.0}
    env = make(make_city(STREET), GOAL, ["graph_image_hwc"], **options)
    env.reset(seed=0)
    seen = [env.step(0)[0] for _ in range(5)][-1]
    # The view's cone tints nodes 7 to 9, and the goal covers 19.
    assert marked(seen, VISITED) == [2, 3, 4, 5, 6]
    assert marked(seen, COIN) == [0, 1, *range(10, 19), 20]
    assert marked(env.reset()[0], VISITED) == []


def test_the_couriers_map_shows_the_path_to_its_goal(make_city):
    env = make(make_city(STREET), "courier_game", ["graph_image_hwc"], goal_radius_m=70)
    seen, info = env.reset(seed=0)
    first, last = sorted(int(info[key][1:]) for key in ("current_pano_id", "current_goal_id"))
    assert {*range(first + 3, last - 2)} <= {*marked(seen, PATH)} <= {*range(first, last)}
    assert marked(seen, COIN) and last - first > 6


def test_the_oracle_turns_on_the_spot_once_nothing_is_left(make_city):
    env = make(make_city(STREET), "coin_game", ["yaw"], coin_share=0, episode_steps=5)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.oracle_action()
    assert len({step[4]["current_pano_id"] for step in play(env)}) == 1


@pytest.mark.parametrize("game", INSTRUCTION_GAMES)
def test_gymnasiums_contract_is_kept(town, game):
    names = list(spaces_of(town, 6))
    check_env(make(town, game, names, view_size_px=32, render_mode="rgb_array"))


@pytest.mark.parametrize("game", ["coin_game", STEP_BY_STEP])
def test_a_copy_plays_on_alike_and_holds_no_panoramas(town, game):
    env = make(town, game, ["view_image", "graph_image"], view_size_px=32)
    env.reset(seed=0)
    env.step(env.oracle_action())
    assert len(pickle.dumps(env)) < town.panoramas.nbytes / 100
    first, *others = (
        [each.step(each.oracle_action()), each.reset()]
        for each in (copy.deepcopy(env), pickle.loads(pickle.dumps(env)), env)
    )
    assert all(data_equivalence(first, other) for other in others)


@pytest.mark.parametrize(
    ("game", "options", "cause"),
    [
        (GOAL, {"num_instructions": 6}, "raise max_instructions"),
        (GOAL, {"reward_at_gaol": 1}, "the nearest is reward_at_goal"),
        (GOAL, {"instruction_file": "absent.tsv"}, "absent.tsv: no such file"),
        (GOAL, {"instruction_file": "a.tsv", "route_seed": 1}, "route_seed is for generated"),
        (GOAL, {"curriculum": {"phase2_steps": 9}}, "needs instruction_curriculum_type"),
        (INCREMENTAL, {"reward_at_waypoint": 0}, "above 0"),
        (STEP_BY_STEP, {"coin_share": 0.5}, "has no coins"),
        ("coin_game", {"instruction_file": "a.tsv"}, "is for the instruction games"),
    ],
)
def test_conflicting_options_are_refused(town, game, options, cause):
    with pytest.raises(CitynavError, match=cause):
        make(town, game, ["yaw"], **options)


def test_reset_refuses_options(town):
    env = make(town, "coin_game", ["yaw"])
    assert env.reset(seed=0, options={}) == env.reset(seed=0, options=None)
    with pytest.raises(CitynavError, match="start_pano"):
        env.reset(options={"start_pano": "p0"})
