import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence

from citynav import CitynavError


def test_passes_gymnasiums_checker(town):
    check_env(gymnasium.make("citynav/Courier-v0", city=town.path).unwrapped)


def test_an_episode_is_truncated_after_1000_steps(town):
    env = gymnasium.make("citynav/Courier-v0", city=str(town.path))
    observation, info = env.reset(seed=0)
    assert observation["goal"].sum() == pytest.approx(1)
    assert set(info) == {"goal_reward", "lat", "lng", "bearing_deg", "goal_lat", "goal_lng"}
    ends = [env.step(step % 5)[2:4] for step in range(1000)]
    assert ends == [(False, False)] * 999 + [(False, True)]
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)


def test_the_first_of_a_vector_is_the_single_environment(town):
    single = gymnasium.make("citynav/Courier-v0", city=town.path, episode_steps=60)
    vector = gymnasium.make_vec("citynav/Courier-v0", 3, city=town.path, episode_steps=60)
    single.reset(seed=4)
    vector.reset(seed=4)
    for actions in np.random.default_rng(0).integers(5, size=(60, 3)):
        one, many = single.step(actions[0]), vector.step(actions)
        assert many[0] in vector.observation_space
        np.testing.assert_array_equal(one[0]["view"], many[0]["view"][0])
        assert (one[1], one[3], one[4]["lat"]) == (many[1][0], many[3][0], many[4]["lat"][0])
    _, reward, _, truncated, _ = vector.step(actions)
    assert many[3].all() and not truncated.any() and not reward.any()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("goal_radius", "goal_radius is not a setting; the nearest is goal_radius_m$"),
        ("view_size", "view_size is not a setting; the nearest is view_size_px$"),
        ("curiculum", "the nearest is curriculum$"),
        ("frame_skip", "frame_skip is not a setting$"),
        ("colour", "colour is not a setting$"),
        ("roaming", "roaming is not a setting$"),
    ],
)
def test_an_unknown_setting_is_named_with_one_that_is_really_near(town, option, message):
    with pytest.raises(CitynavError, match=message):
        gymnasium.make("citynav/Courier-v0", city=town.path, **{option: 5})


def place(town, node):
    return town.graph.lat_deg[node], town.graph.lng_deg[node]


def test_reset_takes_a_start_a_bearing_and_a_goal(town):
    env, far = (
        gymnasium.make("citynav/Courier-v0", city=town),
        town.graph.distances_m(town.graph.xy_m[7]).argmax(),
    )
    options = {"start": town.graph.ids[7], "goal": place(town, far), "bearing_deg": -90}
    observation, info = env.reset(seed=0, options=options)
    assert (info["lat"], info["lng"], info["bearing_deg"]) == (*place(town, 7), 270)
    assert (info["goal_lat"], info["goal_lng"]) == place(town, far)
    np.testing.assert_array_equal(
        observation["view"], town.views(np.array([7]), np.array([270]))[0]
    )
    assert env.reset(options={"goal": place(town, far)})[1]["goal_lat"] == place(town, far)[0]
    assert env.reset(seed=1)[1] == gymnasium.make("citynav/Courier-v0", city=town).reset(seed=1)[1]

    envs = gymnasium.make_vec("citynav/Courier-v0", 2, city=town)
    for starts in ([place(town, 3), place(town, 9)], town.graph.ids[[3, 9]]):
        assert envs.reset(options={"start": starts})[1]["lat"].tolist() == [
            place(town, n)[0] for n in (3, 9)
        ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"strat": 1}, "strat is not an option of reset; the nearest is start"),
        ({"weather": 1}, "it takes start, goal, bearing_deg"),
        ({"start": (10, 10)}, "start: .* is outside"),
        ({"goal": "nowhere"}, "has no node nowhere"),
        ({"start": 3}, "give a node's id or a latitude and a longitude"),
        ({"bearing_deg": float("nan")}, "give a finite number"),
    ],
)
def test_reset_refuses_what_it_cannot_do(town, options, cause):
    with pytest.raises(CitynavError, match=cause):
        gymnasium.make("citynav/Courier-v0", city=town).reset(options=options)


def test_a_start_at_the_goal_is_refused(town):
    with pytest.raises(CitynavError, match="it has arrived"):
        options = dict.fromkeys(["start", "goal"], place(town, 3))
        gymnasium.make("citynav/Courier-v0", city=town).reset(options=options)


@pytest.mark.parametrize("name", ["Courier", "GridWorld"])
def test_reset_mask_leaves_the_others_episodes_as_they_were(town, name):
    options = {"city": town, "coin_share": 0.5} if name == "Courier" else {}
    masked, plain = (
        gymnasium.make_vec(f"citynav/{name}-v0", 2, max_episode_steps=9, **options) for _ in "ab"
    )
    start, _ = masked.reset(seed=0), plain.reset(seed=0)
    for step, actions in enumerate(np.random.default_rng(0).integers(5, size=(12, 2)), 1):
        ours, theirs = masked.step(actions), plain.step(actions)
        assert data_equivalence(*(rows(each[:4], 1) for each in (ours, theirs)))
        assert ours[3].tolist() == [False, step == 9]
        if step in (4, 9):
            again, infos = masked.reset(seed=0, options={"reset_mask": np.array([True, False])})
            assert data_equivalence(rows([again], 0), rows(start[:1], 0))
            assert infos["_goal_reward"].tolist() == [True, False]
    with pytest.raises(CitynavError, match="reset_mask must be 2 booleans"):
        masked.reset(options={"reset_mask": [0, 1]})


OPTIONS_WITH_CHANCE = {
    "Courier": {"coin_share": 0.5},
    "GridWorld": {
        "start_method": "random",
        "goal_method": "random",
        "obstacles": [{"x": 3, "y": 3, "dir": 4, "method": "random", "include_state": True}],
    },
}


@pytest.mark.parametrize("name", OPTIONS_WITH_CHANCE)
def test_with_a_list_of_seeds_each_agent_plays_as_it_would_alone(town, name):
    options = OPTIONS_WITH_CHANCE[name] | ({"city": town} if name == "Courier" else {})
    ours, singles = (
        gymnasium.make_vec(f"citynav/{name}-v0", 3, mode, episode_steps=50, **options)
        for mode in (None, "sync")
    )
    mask, rng = np.array([True, False, True]), np.random.default_rng(0)
    for seeds, reset_options in ([7, 3, 7], {}), ([1, None, 2], {"reset_mask": mask}):
        starts = (
            envs.reset(seed=seeds, options=dict(reset_options))[0] for envs in (ours, singles)
        )
        assert data_equivalence(*starts)
        for actions in rng.integers(5, size=(12, 3)):
            stepped = ours.step(actions)
            assert data_equivalence(stepped[:4], singles.step(actions)[:4])


def test_an_agent_without_a_seed_in_the_list_starts_anew(town):
    envs = gymnasium.make_vec("citynav/Courier-v0", 2, city=town)
    first, second = (envs.reset(seed=[4, None])[1]["bearing_deg"] for _ in "ab")
    assert (first == second).tolist() == [True, False]


@pytest.mark.parametrize("seeds", [[1], [1, 2, 3], [1, -2], [1, 2.5], [[1], [2]], "12"])
def test_a_wrong_list_of_seeds_is_refused(seeds):
    with pytest.raises(CitynavError, match="seed must be"):
        gymnasium.make_vec("citynav/GridWorld-v0", 2).reset(seed=seeds)


def rows(parts, row):
    return [{k: v[row] for k, v in p.items()} if isinstance(p, dict) else p[row] for p in parts]


@pytest.mark.parametrize("options", [{}, {"goal_code": "binned"}])
def test_a_pickled_environment_goes_on_alike_and_carries_no_pictures(town, options):
    env = gymnasium.make("citynav/Courier-v0", city=town, **options)
    env.reset(seed=0)
    env.step(0)
    data = pickle.dumps(env)
    assert len(data) < town.panoramas.nbytes / 20
    copy = pickle.loads(data)
    assert all(data_equivalence(env.step(a), copy.step(a)) for a in [0, 3, 0, 0, 2, 0])


def test_a_curriculum_keeps_goals_near_until_its_steps_have_passed(town):
    curriculum = {"start_range_m": 120, "phase1_steps": 64}
    envs = gymnasium.make_vec("citynav/Courier-v0", 16, city=town, curriculum=curriculum)

    def furthest_m():
        infos, to_xy_m = envs.reset(seed=0)[1], town.graph.frame.to_xy_m
        offset_m = to_xy_m(infos["lat"], infos["lng"]) - to_xy_m(
            infos["goal_lat"], infos["goal_lng"]
        )
        return np.linalg.norm(offset_m, axis=1).max()

    assert furthest_m() <= 120
    for _ in range(4):
        envs.step(np.zeros(16, int))
    assert furthest_m() > 150
