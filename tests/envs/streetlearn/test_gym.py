from contextlib import closing
from dataclasses import replace

import gymnasium
import networkx as nx
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector.utils import (
    create_shared_memory,
    read_from_shared_memory,
    write_to_shared_memory,
)

import citynav
from citynav.city.geodesy import bearing_deg, wrap_deg
from citynav.envs.streetlearn.games import GameStep
from citynav.envs.streetlearn.gym import Moment, Observer, spaces_of
from citynav.envs.world import ahead, street_exits
from citynav.importers.leveldb import Pano


def make(city, **options):
    return gymnasium.make("citynav/StreetLearn-v0", city=city.path, **options)


def test_forward_takes_the_nearest_node_within_three_hops_and_thirty_degrees(town):
    graph, exits = town.graph, street_exits(town.graph, "nearest")
    streets = graph.to_networkx()
    for node, facing_deg in enumerate(np.random.default_rng(0).uniform(0, 360, len(graph))):
        offset_m = graph.xy_m - graph.xy_m[node]
        seen = [
            to
            for to in nx.ego_graph(streets, node, 3, center=False)
            if abs(wrap_deg(bearing_deg(offset_m[to]) - facing_deg)) < 30
        ]
        nearest = min(seen, key=lambda to: np.hypot(*offset_m[to]), default=node)
        assert ahead(exits, node, facing_deg) == nearest


@pytest.mark.parametrize(
    ("altitude_m", "expected"), [([0, 1, 1], 2), ([0, 5, 1], 2), ([0, 1, 2], 0)]
)
def test_a_corner_is_cut_only_on_the_level(make_graph, altitude_m, expected):
    graph = replace(make_graph([(0, 0), (10, 0), (10, 10)]), altitude_m=np.array(altitude_m))
    assert ahead(street_exits(graph, "nearest"), 0, 45.0) == expected


@pytest.mark.parametrize("game", ["coin_game", "exploration_game", "courier_game"])
def test_every_game_and_observation_keeps_gymnasiums_contract(town, game):
    names = list(spaces_of(town))
    check_env(make(town, game=game, observations=names, render_mode="rgb_array").unwrapped)


def test_observations_are_as_upstream_defines_them(make_city):
    observer = Observer(make_city([(0, 0), (10, 0), (10, 10), (40, 20)]))
    now = Moment(2, 200.0, action=2, earlier_reward=0.0, game=GameStep(0.0, {}, goal_node=3))
    assert (observer.yaw(now), observer.yaw_label(now)) == (-160, 8)
    assert observer.latlng(now) == pytest.approx([0.5, 0.25])
    assert observer.latlng_label(now._replace(node=0)) == 0
    assert observer.target_latlng_label(now) == 32 * 31 + 31
    assert np.flatnonzero(observer.neighbors(now)).tolist() == [0, 1, 5]
    assert observer.prev_action(now).tolist() == [0, -67.5, 0, 0]
    assert Pano.FromString(observer.target_metadata(now).tobytes()).id == "p3"
    assert not len(observer.target_metadata(now._replace(game=GameStep(0.0, {}))))


@pytest.mark.parametrize("game", ["coin_game", "exploration_game"])
def test_each_coin_pays_once_and_the_last_ends_an_exploration(make_city, game):
    city = make_city([(10 * i, 0) for i in range(6)])
    env = make(city, game=game, coin_share=1.0, coin_reward=2.0, observations=["prev_reward"])
    assert env.reset(seed=0)[1] | {"current_pano_id": ""} == {
        "num_coins": 6,
        "num_coins_left": 5,
        "current_pano_id": "",
    }
    rewards, over, truncated = [0.0], False, False
    rng = np.random.default_rng(0)
    while not (over or truncated):
        seen, reward, over, truncated, info = env.step(rng.choice([0, 0, 0, 3]))
        assert seen["prev_reward"] == rewards[-1]
        rewards.append(reward)
    assert sum(rewards) == 10 and info["num_coins_left"] == 0
    assert over == (game == "exploration_game") == (len(rewards) <= 1000)


@pytest.mark.parametrize("options", [{"game": "chess"}, {"observations": ["thumbnails"]}])
def test_unknown_names_are_refused(town, options):
    with pytest.raises(citynav.CitynavError, match=next(iter(options))):
        make(town, **options)


@pytest.mark.parametrize(
    ("game", "options"),
    [
        ("coin_game", {}),
        ("courier_game", {}),
        ("step_by_step_instruction_game", {"route_count": 20}),
    ],
)
def test_environments_in_processes_give_what_they_do_in_one(town, game, options):
    names = list(spaces_of(town, thumbnails=len(options)))
    options = options | {"city": town.path, "game": game, "observations": names, "episode_steps": 3}
    played = []
    for mode in ("sync", "async"):
        with closing(gymnasium.make_vec("citynav/StreetLearn-v0", 2, mode, **options)) as envs:
            played.append([envs.reset(seed=[5, 1]), *(envs.step([0, 3]) for _ in range(9))])
    assert all(data_equivalence(*pair, exact=True) for pair in zip(*played, strict=True))
    seen, info = played[1][0]
    ids = [Pano.FromString(each.tobytes()).id for each in seen["metadata"]]
    assert ids == info["current_pano_id"].tolist()


def test_the_longest_metadata_can_be_shared(make_city):
    city = make_city([(0, 0), (10, 0)])
    ids = np.array(["\U0001f600" * 200, "p"])
    city = replace(city, graph=replace(city.graph, ids=ids, altitude_m=np.ones(2)))
    space = spaces_of(city)["metadata"]
    pano = Observer(city).metadata(Moment(0, 0, 0, 0, GameStep(0.0, {})))
    write_to_shared_memory(space, 0, pano, memory := create_shared_memory(space))
    np.testing.assert_array_equal(read_from_shared_memory(space, memory)[0], pano)
