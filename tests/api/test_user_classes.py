import json
import shutil
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import citynav
from citynav import CitynavError

HERE = Path(__file__).parent
MINE = {
    "network.encoder": "mine:Awkward",
    "learner.extra_loss": "mine:TurnRight",
    "task.kind": "mine:ThreeSteps",
}
ARGUMENTS = {
    "network.encoder_arguments": {"channels": np.int64(6)},
    "learner.extra_loss_arguments.action": 4,
}
SMALL = {
    "world.agents": 4,
    "learner.unroll_steps": 5,
    "view.size_px": 42,
    "learner.learning_rate": 0.01,
}
TRUST = sorted(MINE.values())
FLAGS = " ".join(f"--trust {name}" for name in TRUST)


@pytest.fixture(autouse=True)
def mine(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 20)


@pytest.fixture(scope="module")
def run(town, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(HERE)
        folder, settings = tmp_path_factory.mktemp("own") / "run", MINE | ARGUMENTS | SMALL
        return citynav.train(folder, town, config="unguided", settings=settings, steps=400)


def check_what_it_learned(run, town):
    agent = citynav.load_agent(run, trust=TRUST)
    env = gymnasium.make("citynav/Courier-v0", city=town, kind="mine:ThreeSteps", view_size_px=42)
    agent.act(env.reset(seed=0)[0])
    assert torch.tensor(agent.logits).softmax(0)[4] > 0.8
    encoder = agent.module.encoder.module
    assert encoder.layers[1].num_batches_tracked > 0 and type(encoder).__name__ == "Awkward"
    assert encoder.layers[0].out_channels == 6


def test_all_three_train_in_process_and_resume(run, town, tmp_path):
    check_what_it_learned(run, town)
    copy, updates = shutil.copytree(run, tmp_path / "run"), []
    citynav.train(copy, resume=True, steps=420, trust=TRUST, callback=updates.append)
    [update] = updates
    assert update["loss/extra/right"] < 0.3 and update["loss/extra/east"] > 0


@pytest.mark.system
def test_all_three_train_through_the_nodes(town, tmp_path):
    pytest.importorskip("rclpy")
    options = {
        "config": "unguided",
        "settings": MINE | ARGUMENTS | SMALL,
        "steps": 400,
        "in_process": False,
    }
    run = citynav.train(tmp_path / "run", town, **options)
    check_what_it_learned(run, town)
    from citynav.evaluation.report.figures import learning_curve
    from citynav.learning.run import open_run
    from citynav.user_classes import trusting

    with trusting(TRUST):
        steps, reward = learning_curve(open_run(run), 0)
    # An episode of four observations pays 1, if the world ends it. The log is written by the clock,
    # so one point may be of a single unroll, which holds an episode and one step of the next.
    assert np.average(reward, weights=np.diff(steps, prepend=0)) == pytest.approx(250, rel=0.04)


def test_they_train_guided_too(town, tmp_path):
    settings = MINE | ARGUMENTS | SMALL | {"task.kind": "mine:Tolled"}
    run = citynav.train(tmp_path / "run", town, settings=settings, steps=40)
    agent = citynav.load_agent(run, trust=[*TRUST, "mine:Tolled"])
    assert agent.module.encoder.module.layers[1].num_batches_tracked > 0
    assert citynav.evaluate(agent, episodes=8)["oracle_goal_reward"] > 0


def test_a_task_ends_its_episodes_and_is_scored(run, town):
    envs = gymnasium.make_vec("citynav/Courier-v0", 2, city=town, kind="mine:ThreeSteps")
    assert envs.reset(seed=0)[0]["goal"].shape == (2, 3)
    steps = [envs.step([0, 1]) for _ in range(8)]
    assert [step[2].all() for step in steps] == [False, False, True, False] * 2
    assert not any(step[3].any() for step in steps) and np.isnan(steps[0][4]["goal_lat"]).all()
    with pytest.raises(CitynavError, match="cannot be given a goal"):
        envs.reset(options={"goal": town.graph.ids[0]})
    scores = citynav.evaluate(run, episodes=2, trust=TRUST)
    assert scores["goal_reward"] == pytest.approx(5) and scores["oracle_ratio"] is None


def test_a_stored_run_imports_nothing_unasked(run, town, tmp_path, monkeypatch, command):
    monkeypatch.delitem(sys.modules, "mine")
    for attempt in (
        lambda: citynav.load_agent(run),
        lambda: citynav.load_agent(max(run.glob("checkpoints/*"))),
        lambda: citynav.load_agent(run, trust=TRUST[1:]),
        lambda: citynav.evaluate(run),
        lambda: citynav.train(run, resume=True, steps=999),
        lambda: citynav.train(tmp_path / "new", town, transfer_from=run),
        lambda: citynav.train(tmp_path / "new", town, config=run / "config.yaml"),
    ):
        with pytest.raises(CitynavError, match=r"names mine:Awkward.*--trust mine:Awkward"):
            attempt()
    for name in ("eval", "report", "export", "train --resume --in-process --out"):
        status, _, errors = command(f"{name} {run}")
        assert status == 1 and FLAGS in errors
    assert "mine" not in sys.modules and not (tmp_path / "new").exists()
    assert json.loads(command(f"eval {run} --episodes 1 --json {FLAGS}")[1])["goal_reward"] > 0


def test_a_task_without_goals_gets_a_report(run, tmp_path, command):
    assert command(f"report {run} --episodes 1 --out page.html {FLAGS}")[0] == 0
    page = (tmp_path / "page.html").read_text()
    assert "mine:ThreeSteps" in page and "Routes" in page and "Probes" not in page


def test_weights_from_a_topic_import_nothing_unasked(run):
    from citynav.agents.weights import Weights

    weights = Weights.from_bytes(max(run.glob("checkpoints/*")).read_bytes())
    with pytest.raises(CitynavError, match="--trust mine:Awkward"):
        weights.build_network()


def test_the_command_finds_a_file_in_the_working_folder(town, tmp_path, command):
    shutil.copy(HERE / "mine.py", tmp_path / "beside_me.py")
    line = f"train --in-process --out run --city {town.path} --config paper --steps 10"
    line += " --set network.encoder=beside_me:Awkward --set world.agents=2"
    status, _, errors = command(f"{line} --set learner.unroll_steps=5")
    assert status == 0 and "finished after 10 steps" in errors


@pytest.mark.parametrize(
    ("key", "name", "cause"),
    [
        (
            "network.encoder",
            "resnet",
            "use paper, resnet18, dinov2, dinov2_vlad, auto, or MODULE:CLASS",
        ),
        ("network.encoder", "yours:Tiny", "cannot be imported: .*No module named 'yours'"),
        ("network.encoder", "mine:Lost", "not a subclass of Module"),
        ("network.encoder", "mine:Broken", r"KeyError: 'depth' \(line \d+ of mine\)"),
        ("network.encoder", "mine:Miscounted", r"gave \(2, 24\), not \(2, 25\)"),
        ("learner.extra_loss", "mine:Awkward", "cannot be built from .*'view_shape'"),
        ("network.encoder_arguments.depth", 2, "needs a network.encoder of your own"),
        ("network.encoder_arguments.act", len, "may hold only finite numbers"),
        ("learner.extra_loss_arguments.depth", 2, "needs a learner.extra_loss"),
        ("network", {"encoder": "mine:Awkward", "encoder_arguments.depth": 2}, "argument 'depth'"),
        ("task.kind", "mine:Unannounced", "ends_episodes = True"),
        ("task.kind", "mine:Lost", "reward is not finite"),
    ],
)
def test_a_wrong_class_is_named_and_leaves_no_run(town, tmp_path, key, name, cause):
    with pytest.raises(CitynavError, match=cause):
        citynav.train(tmp_path / "run", town, config="paper", settings={key: name})
    assert not (tmp_path / "run").exists()


def test_a_notebooks_class_trains_in_process_only(town, tmp_path, monkeypatch):
    from mine import Awkward

    cell = type("Cell", (Awkward,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Cell", cell, raising=False)
    options = {"config": "paper", "settings": SMALL | {"network.encoder": cell}, "steps": 20}
    run = citynav.train(tmp_path / "run", town, **options)
    assert isinstance(citynav.load_agent(run, trust=cell).module.encoder.module, cell)
    pytest.importorskip("rclpy")
    with pytest.raises(CitynavError, match="exists only in this process"):
        citynav.train(tmp_path / "other", town, in_process=False, **options)


@pytest.mark.parametrize(
    ("reshape", "for_a_step"),
    [
        (lambda loss: loss[:-1], 2),
        (lambda loss: loss[:-1].flatten(), 2),
        (lambda loss: loss[:-1, :, None].expand(-1, -1, 3), 6),
        (lambda loss: loss[:-2], 2 * 4 / 5),
        (lambda loss: loss.mean(), None),
        (lambda loss: loss.sum(), None),
        (lambda loss: loss.mean(0), None),
        (lambda loss: loss[:-1].mean(1), None),
        (lambda loss: loss.mean(0, keepdim=True), None),
        (lambda loss: loss.mean(1, keepdim=True), None),
    ],
)
def test_an_extra_loss_counts_at_every_step_or_is_refused(
    tmp_path, monkeypatch, reshape, for_a_step
):
    monkeypatch.setattr("mine.Shaped.reshape", reshape)
    settings = {"learner.extra_loss": "mine:Shaped", "world.agents": 4, "learner.unroll_steps": 5}
    updates = []
    options = {"config": "gridworld", "settings": settings, "steps": 20, "callback": updates.append}
    if for_a_step is None:
        with pytest.raises(CitynavError, match=r"each step and agent, here \[5, 4\]"):
            citynav.train(tmp_path / "run", **options)
    else:
        citynav.train(tmp_path / "run", **options)
        assert updates[0]["loss/extra/two"] == pytest.approx(for_a_step)
