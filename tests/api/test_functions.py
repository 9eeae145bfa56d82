import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
import torch

import citynav
from citynav import CitynavError
from citynav.learning.run import open_run

SMALL = {"world": {"agents": 4}, "learner.unroll_steps": 5}


@pytest.fixture(autouse=True)
def short_episodes(monkeypatch):
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 60)


class Hashing:
    """Its actions depend on every pixel, the goal and the episode so far. It keeps what it saw."""

    def __init__(self):
        self.resets, self.seen = 0, []

    def reset(self):
        self.resets, self.total = self.resets + 1, 0

    def act(self, observation, reward):
        if isinstance(observation, dict):
            observation = observation["view"].sum(axis=(-3, -2, -1)) + observation["goal"].argmax(
                -1
            )
        else:
            observation = observation.sum(axis=-1)
        self.total = (self.total + observation + np.ceil(reward)).astype(int)
        self.seen.append(self.total)
        return np.where(self.total % 8 > 4, 0, self.total % 8)


def test_every_export_is_there_and_cities_need_no_pytorch():
    assert all(getattr(citynav, name).__doc__ for name in citynav.__all__)
    script = "import citynav, sys; citynav.import_city, citynav.Task; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_the_version_is_the_packages_and_runs_record_it(command, board_run, mapped_run, request):
    version, root = citynav.__version__, request.config.rootpath
    assert f'\nversion = "{version}"\n' in (root / "pyproject.toml").read_text()
    assert f"<version>{version}</version>" in (root / "package.xml").read_text()
    assert command("--version")[1] == f"citynav, version {version}\n"
    for run in (board_run, mapped_run):
        assert open_run(run).weights.metadata["citynav_version"] == version
        assert (run / "config.yaml").read_text().startswith(f"# Written by citynav {version}\n")


def test_train_makes_the_commands_weights_and_leaves_the_callers_generator(town, tmp_path, command):
    before = torch.get_rng_state()
    with ThreadPoolExecutor() as other_thread:
        options = {"config": "paper", "settings": SMALL, "steps": np.int64(40), "seed": np.int64(3)}
        run = other_thread.submit(citynav.train, tmp_path / "a", town, **options).result()
    assert torch.equal(before, torch.get_rng_state())
    line = f"train --in-process --out b --city {town.path} --config paper --steps 40 --seed 3"
    assert command(f"{line} --set world.agents=4 --set learner.unroll_steps=5")[0] == 0
    ours, theirs = (open_run(each).weights.tensors for each in (run, tmp_path / "b"))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


def test_a_callback_or_ctrl_c_stops_a_run_that_then_goes_on(town, tmp_path):
    run, updates = tmp_path / "run", []

    def two_updates(update):
        updates.append(update)
        return update["updates"] < 2

    citynav.train(run, town, config="paper", settings=SMALL, steps=100, callback=two_updates)
    assert [(each["steps"], each["done"]) for each in updates] == [(20, 0.2), (40, 0.4)]
    assert {"loss/policy", "train/goal_reward"} < updates[0].keys()
    with pytest.raises(KeyboardInterrupt, match="resume=True"):
        citynav.train(run, resume=True, callback=lambda _: os.kill(os.getpid(), signal.SIGINT))
    assert open_run(run).progress.steps == 60
    assert open_run(citynav.train(run, resume=True)).progress.steps == 100


def test_evaluate_gives_the_commands_json(default_run, town, night, command):
    options = f"--episodes 2 --seed 4 --visit {night.path} --change blur --json"
    arguments = {"episodes": 2, "seed": 4, "visit": night, "change": "blur"}
    expected = json.loads(command(f"eval {default_run} {options}")[1])
    assert citynav.evaluate(default_run, **arguments) == expected
    assert citynav.evaluate(citynav.load_agent(default_run), **arguments) == expected
    expected = json.loads(command(f"eval heuristic --city {town.path} {options}")[1])
    assert citynav.evaluate("heuristic", town, **arguments) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"change": "mixed", "settings": {"task.coin_share": 0.3, "task.goal_radius_m": 30}},
        {"settings": {"view.size_px": 40}},
    ],
)
def test_one_at_a_time_plays_the_very_episodes_of_a_batch(town, options):
    single, batch = Hashing(), Hashing()
    scores = citynav.evaluate(single, town, episodes=3, **options)
    assert citynav.evaluate(batch, town, episodes=3, batched=True, **options) == scores
    assert single.resets == 3 * batch.resets
    by_set = np.reshape(single.seen, (batch.resets, 3, -1))
    np.testing.assert_array_equal(by_set.swapaxes(1, 2).reshape(-1, 3), batch.seen)


def test_a_policy_is_scored_on_gridworld_too():
    scores = citynav.evaluate(Hashing(), config="gridworld", episodes=6)
    assert citynav.evaluate(Hashing(), config="gridworld", episodes=6, batched=True) == scores
    best = citynav.evaluate("oracle", config="gridworld", episodes=6)
    assert scores["return"] < scores["oracle_return"] == best["return"]
    assert np.mean(scores["by_episode"]["return"]) == scores["return"]
    assert scores["by_episode"]["oracle_return"] == best["by_episode"]["return"]


class Saying:
    def __init__(self, action):
        self.reset, self.act = lambda: None, lambda *_: action


@pytest.mark.parametrize(
    ("policy", "options", "cause"),
    [
        (Saying(5), {}, "act gave 5, not an action from 0 to 4"),
        (Saying(0.5), {}, "act gave 0.5"),
        (Saying((np.array(1), None)), {}, "not an action"),
        (Saying(1), {"batched": True}, "not 2 actions"),
        (len, {}, r"with reset\(\) and act"),
        (Hashing, {}, "a policy is an object"),
        (Saying(1), {"settings": ["task.goal_radius_m=9"]}, "give a dict"),
        (Saying(1), {"city": None}, "needs a --city"),
        (Saying(1), {"episodes": 0}, "episodes is 0"),
        (Saying(1), {"change": "fog"}, "fog"),
        (Saying(1), {"settings": {"learner.discount": 0}}, "learner does not bear on a score"),
        ("some-run", {"settings": {"task.goal_radius_m": 9}}, "under its own settings"),
    ],
)
def test_what_cannot_be_scored_is_named(town, policy, options, cause):
    with pytest.raises(CitynavError, match=cause):
        citynav.evaluate(policy, **{"city": town, "episodes": 2} | options)


def test_an_agent_takes_batches_and_follows_their_resets(default_run, town):
    """Each row against an agent of its own, which is made to have taken the same actions."""
    envs = gymnasium.make_vec("citynav/Courier-v0", 3, city=town, max_episode_steps=4)
    batch, single = citynav.load_agent(default_run), citynav.load_agent(default_run)
    (observations, _), rewards, done = envs.reset(seed=0), np.zeros(3), np.zeros(3, bool)
    for step in range(12):
        actions = batch.act(observations, rewards, done)
        assert actions.shape == batch.value.shape == (3,) and batch.logits.shape == (3, 5)
        if step % 5 == 0:
            single.reset()
            single.act({name: each[1] for name, each in observations.items()}, rewards[1])
            np.testing.assert_allclose(single.logits, batch.logits[1], atol=0.1)
            assert single.value == pytest.approx(batch.value[1], abs=0.05)
        observations, rewards, terminated, truncated, _ = envs.step(actions)
        done = terminated | truncated
    batch.reset([False, True, False])
    batch.act(observations)
    single.reset()
    single.act({name: each[1] for name, each in observations.items()})
    np.testing.assert_allclose(single.logits, batch.logits[1], atol=0.1)


def test_the_module_is_the_one_that_acts_and_is_scored(default_run, town):
    agent = citynav.load_agent(default_run)
    with pytest.raises(CitynavError, match="before the first act"):
        _ = agent.logits
    observation, _ = gymnasium.make("citynav/Courier-v0", city=town).reset(seed=0)
    features = agent.module.encoder(torch.tensor(observation["view"][None]))
    assert features.dtype == torch.float32 and features.requires_grad
    agent.module.policy.register_forward_hook(
        lambda *hook_args: 0 * hook_args[-1] + 3 * torch.eye(5)[0]
    )
    assert citynav.evaluate(agent, episodes=4, change=None)["goal_reward"] > 0
    agent.module.policy.register_forward_hook(
        lambda *hook_args: hook_args[-1] + 1000 * torch.eye(5)[1]
    )
    assert agent.act(observation) == 1 and citynav.evaluate(agent, episodes=4)["goal_reward"] == 0


def test_an_agent_takes_batches_of_gridworld_states(board_run):
    board = open_run(board_run).config.gridworld.model_dump()
    envs = gymnasium.make_vec("citynav/GridWorld-v0", 4, **board)
    assert citynav.load_agent(board_run).act(envs.reset(seed=0)[0]) in envs.action_space


@pytest.mark.parametrize("options", [{}, {"vectorization_mode": "sync"}])
def test_the_oracle_delivers_in_a_vector_environment(town, options):
    envs = gymnasium.make_vec(
        "citynav/Courier-v0", 2, city=town, episode_steps=150, view_size_px=32, **options
    )
    oracle, (observations, _), earned = citynav.oracle(envs), envs.reset(seed=0), []
    for _ in range(301):
        observations, *_, infos = envs.step(oracle.act(observations, 0))
        earned.append(infos["goal_reward"])
    assert (np.sum(earned[:150], axis=0) > 0).all() and (np.sum(earned[151:], axis=0) > 0).all()


@pytest.mark.parametrize("name", ["GridWorld", "StreetLearn", "Courier"])
def test_the_oracle_takes_over_in_the_middle_of_an_episode(town, name):
    options = {"GridWorld": {}, "Courier": {"city": town}}
    game = {"city": town, "game": "goal_instruction_game", "observations": ["yaw"]}
    env = gymnasium.make(f"citynav/{name}-v0", **options.get(name, game))
    oracle = citynav.oracle(env)
    for seed in range(2):
        env.reset(seed=seed)
        observation, reward, *_ = env.step(3)
        for _ in range(200):
            observation, reward, ended, _, info = env.step(oracle.act(observation, reward))
            if arrived := ended or info.get("goal_reward"):
                break
        assert arrived
    with pytest.raises(CitynavError, match="an environment of citynav's"):
        citynav.oracle(gymnasium.make("CartPole-v1"))
