import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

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


def test_an_unknown_option_is_named(town):
    with pytest.raises(CitynavError, match="goal_radius is not a setting"):
        gymnasium.make("citynav/Courier-v0", city=town.path, goal_radius=5)
