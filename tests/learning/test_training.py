import itertools
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from citynav.agents.actor import Actor
from citynav.agents.checkpoint import load_checkpoint
from citynav.city.store import write_city
from citynav.errors import CitynavError
from citynav.evaluation.episodes import play
from citynav.evaluation.pictures import PictureSet
from citynav.evaluation.policies import heuristic, oracle, trained
from citynav.learning.in_process import World, train_in_process
from citynav.learning.preparation import prepare_run
from citynav.learning.run import open_run
from citynav.learning.trainer import Trainer

CPU = torch.device("cpu")


@pytest.fixture(
    params=["pretrained", "small", "guided"], ids=["default", "paper-encoder", "guided"]
)
def quick(request):
    """A preset, and settings for it."""
    return "guided" if request.param == "guided" else None, request.getfixturevalue(request.param)


@pytest.fixture
def prepare(town, tmp_path, quick):
    def prepare(name, **options):
        options = {"cities": [str(town.path)], "device": "cpu"} | options
        return prepare_run(tmp_path / name, *quick, **options)

    return prepare


def same(a, b):
    a, b = load_checkpoint(a).tensors, load_checkpoint(b).tensors
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def test_an_agent_learns_to_deliver_and_needs_its_eyes(town, trained_run):
    run = open_run(trained_run)

    def reward(policy, **shown):
        return play(town, run.config.task, policy, 8, seed=0, **shown).goal_reward.sum()

    agent = reward(trained(run.checkpoint, CPU))
    assert agent > 0.5 * reward(oracle(town, run.config.task))
    assert agent > 3 * reward(heuristic(town))
    assert agent > 3 * reward(trained(run.checkpoint, CPU), pictures=PictureSet(change="blank"))


def test_tensorboard_shows_the_losses_fall(trained_run):
    events = EventAccumulator(str(trained_run / "tensorboard")).Reload()
    for tag in ("loss/view_place", "loss/direction"):
        values = [event.value for event in events.Scalars(tag)]
        assert values[-1] < values[0]
    assert {event.value for event in events.Scalars("train/policy_lag_max")} <= {0, 1}


def test_one_seed_repeats_exactly(prepare, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        train_in_process(prepare(name, steps=160, seed=seed))
    assert same(tmp_path / "a", tmp_path / "b")
    assert not same(tmp_path / "a", tmp_path / "c")


@pytest.mark.parametrize("calls", [8, 40])
def test_an_interrupted_run_resumes_with_all_its_state(prepare, tmp_path, calls):
    counter = itertools.count()
    train_in_process(prepare("run", steps=400), interrupted=lambda: next(counter) >= calls)
    stopped = open_run(shutil.copytree(tmp_path / "run", tmp_path / "stopped")).progress
    is_guided = open_run(tmp_path / "run").config.method == "guided"
    assert (stopped.survey_views > 0) == is_guided
    assert (stopped.steps > 0) == (calls == 40 or not is_guided) and stopped.steps < 400

    restored = Trainer(prepare("run", resume=True), CPU)
    with restored.session():
        restored.save()
    assert same(tmp_path / "run", tmp_path / "stopped")
    train_in_process(prepare("run", resume=True))
    assert open_run(tmp_path / "run").progress.steps == 400


def test_a_finished_run_goes_on_only_with_a_larger_budget(prepare, tmp_path):
    train_in_process(prepare("run", steps=80))
    surveyed = open_run(tmp_path / "run").progress.survey_views
    with pytest.raises(CitynavError, match="add --resume"):
        prepare("run", steps=160)
    with pytest.raises(CitynavError, match="has finished its 80 steps"):
        prepare("run", resume=True)
    with pytest.raises(CitynavError, match="cannot change seed"):
        prepare("run", resume=True, steps=160, seed=9)
    train_in_process(prepare("run", resume=True, steps=160))
    progress = open_run(tmp_path / "run").progress
    assert (progress.steps, progress.survey_views) == (160, surveyed)
    more = prepare("run", resume=True, minutes=2).config.minutes
    assert more == pytest.approx(2 + progress.seconds / 60)


def test_a_run_timed_in_minutes_drives_at_least_once(prepare, tmp_path):
    train_in_process(prepare("run", minutes=1e-4))
    assert open_run(tmp_path / "run").progress.steps > 0


def test_the_default_learner_is_the_same_whatever_the_links_are(town, tmp_path, small, make_graph):
    """It gets the same steps, in a city whose links have been drawn anew."""
    links = np.random.default_rng(0).permutation(200).tolist()
    graph = replace(
        town.graph, edges=make_graph(town.graph.xy_m, list(itertools.pairwise(links))).edges
    )
    other = write_city(
        tmp_path / "other", graph, town.landmarks, town.panoramas, town.panoramas.shape[1:]
    )
    runs = [
        prepare_run(tmp_path / f"in-{c.path.name}", None, small, cities=[str(c.path)], steps=200)
        for c in (town, other)
    ]
    trainers = [Trainer(run, CPU) for run in runs]
    world, actor = World(runs[0], 0, CPU), Actor(trainers[0].first_weights(), CPU, 0, True)
    with trainers[0].session(), trainers[1].session():
        while not trainers[0].finished:
            step = world.step(actor, True)
            for trainer in trainers:
                trainer.add([step])
    assert same(*(run.folder for run in runs))


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize(
    "settings",
    [
        "network.architecture=goalnav task.goal_code=scalars curriculum=null",
        "network.skip=false network.heading=false task.goal_code=binned task.coin_share=0.1",
        "network.vision=false task.goal_code=none task.early_reward_radius_m=0",
    ],
)
def test_every_variant_trains_its_policy(town, tmp_path, preset, settings):
    assignments = ["world.agents=4", "learner.unroll_steps=5", *settings.split()]
    run = prepare_run(
        tmp_path, preset, assignments, cities=[str(town.path)], steps=40, device="cpu"
    )
    before = Trainer(run, CPU).weights().build_network().policy.weight
    train_in_process(run)
    after = load_checkpoint(tmp_path).build_network().policy.weight
    assert after.isfinite().all() and not torch.equal(after.bfloat16(), before.bfloat16())


def test_remote_actors_add_their_unrolls_and_hold_nobody_up(town, tmp_path, quick):
    run = prepare_run(
        tmp_path, quick[0], [*quick[1], "survey=null"], cities=[str(town.path)], steps=999
    )
    trainer = Trainer(run, CPU)
    trainer.admit("remote")
    sources = {
        g: (World(run, 0, CPU), Actor(trainer.first_weights(), CPU, 0, True))
        for g in ("", "remote")
    }

    def feed(group, steps):
        world, actor = sources[group]
        return [trainer.add([world.step(actor, True)], group) for _ in range(steps)][-1]

    with trainer.session():
        assert feed("", 6) == [""] and trainer.progress.steps == 40
        assert (
            feed("remote", 11) == [] and trainer.weights("remote").metadata["act_until_step"] == 10
        )
        assert feed("", 5) == ["", "remote"] and trainer.progress.steps == 120
        assert trainer.weights("remote").metadata["act_until_step"] == 15
        trainer.dismiss("remote")
        assert feed("", 5) == [""] and trainer.progress.steps == 160
    assert trainer.progress.world_steps(run.config) == 160


@pytest.mark.parametrize(
    ("field", "spoil"),
    [
        ("node", lambda node: node + 200),
        ("goal_node", lambda node: 0 * node - 1),
        ("goal_code", lambda code: code[:, 1:]),
        ("reward", lambda reward: reward + float("nan")),
        ("action", lambda action: action.float()),
        ("state", lambda state: state[1:]),
        ("views", lambda views: views[:, 1:]),
    ],
)
def test_a_remote_groups_step_is_checked(town, tmp_path, small, field, spoil):
    run = prepare_run(tmp_path, "paper", small[:2], cities=[str(town.path)])
    trainer = Trainer(run, CPU)
    step = World(run, 0, CPU).step(Actor(trainer.weights(), CPU, 0, True), True)
    trainer.check([step])
    with pytest.raises(CitynavError, match=f"^{field} is"):
        trainer.check([step | {field: spoil(step[field])}])
