"""What a release stored must open in every later one. `v1` is of 3da625a, and `v2` of ecdb58e."""

import json
import os
import shutil
import tarfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch

import citynav
from citynav.agents.checkpoint import list_checkpoints
from citynav.agents.network import STATE_SHAPE, Inputs
from citynav.agents.weights import Weights, seen_fingerprints
from citynav.city.geodesy import bearing_deg_from_yaw
from citynav.city.store import open_city, verify_city, write_city
from citynav.city.visits import own_visits
from citynav.envs.goals import goal_code
from citynav.evaluation.pictures import picture_sets
from citynav.evaluation.report.figures import learning_curve
from citynav.learning.preparation import prepare_run
from citynav.learning.run import open_run, write_config
from citynav.robot.recognition import recogniser_of

FIXTURES = Path(__file__).parent / "fixtures"
V1, V2 = (json.loads((FIXTURES / each / "expected.json").read_text()) for each in ("v1", "v2"))
LEARNED, MAPPED = ["table", "no_table", "robot"], ["mapped", "mapped_recorded"]
NODES, BEARINGS_DEG = np.array([1, 3, 5]), np.array([90.0, 270.0, 90.0])
# For bfloat16, which only some processors have, and for the rounding of the ResNet to 8 bits.
LOGIT_TOLERANCE = 0.15


@pytest.fixture(scope="session")
def unpacked(made_once):
    """The cities `lane`, `street`, `recorded` and `keyframes`, and the runs beside them."""

    def unpack(folder):
        for archive in FIXTURES.glob("*/stored.tar.xz"):
            with tarfile.open(archive) as stored:
                stored.extractall(folder, filter="data")

    return made_once("formats", unpack)


@pytest.fixture(autouse=True)
def copied(unpacked, tmp_path, monkeypatch):
    """The checkpoints are large, and so only linked: `rewrite` changes one."""

    def copy(source, to):
        (os.link if source.endswith(".safetensors") else shutil.copyfile)(source, to)

    shutil.copytree(unpacked, tmp_path, copy_function=copy, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def rewrite(path, data):
    path.unlink()
    path.write_bytes(data)


def observation(name):
    """That of three agents in the run's city, from which the release gave the stored outputs."""
    [city] = (run := open_run(name)).open_cities()
    goal = goal_code(city, run.config.task).of(NODES[::-1] + 1)
    return {"view": city.views(NODES, BEARINGS_DEG), "goal": goal}


def test_the_keyframes_of_format_3_open_whole():
    verify_city(city := open_city("keyframes"))
    keyframes = city.keyframes()
    poses = [[10, 10.0001], [20, 20], [5, 90], [5, 0], [0, 1]]
    assert [each.tolist() for each in keyframes.poses] == poses
    lens = 64, 48, (40, 0, 31.5, 0, 40, 23.5, 0, 0, 1), "plumb_bob", (0.1, 0, 0, 0)
    assert keyframes[0][1:] == (lens, (3, -2)) and keyframes[1][1:] == ((0, 0, 1, 1), (0, 0))
    np.testing.assert_allclose(keyframes[0].rgb, np.full((48, 64, 3), (200, 100, 50)), atol=3)


def test_the_city_opens_whole():
    city = open_city("lane")
    assert (city.fingerprint, city.day) == (V1["fingerprint"], 0)
    assert city.graph.ids.tolist() == [f"p{i}" for i in range(7)]
    assert city.graph.heading_deg.tolist() == [30 * i for i in range(7)]
    assert city.graph.edges.tolist() == [[i, i + 1] for i in range(6)]
    assert city.scene() is not None and len(city.landmarks) == 7
    view = city.views(np.array([3]), np.array([40.0]))
    np.testing.assert_allclose(view.mean((0, 1, 2)), V1["view_mean_rgb"], atol=0.5)


def test_the_agent_thinks_as_it_did():
    city, run = open_city("lane"), open_run("run")
    network = run.weights.build_network()
    features = network.encoder(torch.as_tensor(city.views(np.array([3]), np.array([40.0]))))
    goal = torch.as_tensor(goal_code(city, run.config.task).of(np.array([6])))
    inputs = Inputs(goal[None], torch.tensor([[2]]), torch.tensor([[0.5]]), torch.tensor([[False]]))
    logits = network(features[None], inputs, torch.full((1, 4, 256), 0.1)).logits
    np.testing.assert_allclose(logits.detach().flatten(), V1["logits"], atol=2e-4)


def test_a_rendered_city_keeps_its_day_and_its_street_names():
    verify_city(city := open_city("street"))
    assert (city.fingerprint, city.day, city.imagery) == (V2["street"], 2, "rendered")
    assert city.graph.street_name.tolist() == ["Rue de l'Été"] and "OpenStreetMap" in city.credit
    assert len(city.scene().walls) and not city.graph.in_tunnel.any()


def test_a_recorded_city_keeps_what_was_seen_and_its_visit():
    verify_city(city := open_city("recorded"))
    assert (city.fingerprint, city.imagery) == (V2["recorded"], "photo")
    assert city.credit == "monday's camera; tuesday's camera"
    [visit], around_deg = own_visits(city), np.array([0.0, 90.0, 180.0, 270.0])
    assert city.has_seen(np.full(4, 3), around_deg).tolist() == [False, True, False, True]
    assert visit.has_seen(np.full(4, 3), around_deg).tolist() == [False, True, False, False]
    assert visit.covered.tolist() == [False] * 2 + [True] * 4 + [False]
    photographed = np.random.default_rng([3, 90]).integers(40, 256, (2, 3, 3))
    for pictures, brightness in ((city, 1), (visit, 0.8)):
        [view] = pictures.views(np.array([3]), np.array([90.0]))
        np.testing.assert_allclose(view[25::34, 8::34], brightness * photographed, atol=2)


def test_a_run_accepts_its_city_made_again():
    old = open_city("lane")
    stored = old.graph, old.landmarks, old.panoramas, old.panoramas.shape[1:], old.scene()
    new = write_city(Path("again"), *stored)
    assert new.fingerprints == old.fingerprints and new.fingerprint != old.fingerprint
    agent = citynav.load_agent("table", city=new)
    agent.act(observation("table"))
    np.testing.assert_allclose(agent.logits, V2["table"]["logits"], atol=LOGIT_TOLERANCE)


def test_a_run_resumes_in_its_city_and_its_visit_made_again(command):
    def again(old, folder, **more):
        stored = old.graph, old.landmarks, old.panoramas, old.panoramas.shape[1:]
        return write_city(folder, *stored, seen=old.seen, **more)

    old = open_city(Path("recorded").rename("old"))
    [visit] = own_visits(old)
    new = again(old, Path("recorded"), add_to=lambda draft: again(visit.source, draft / "visits/2"))
    run = open_run("robot")
    assert run.config.cities == (str(new.path.resolve()),) and new.fingerprint != old.fingerprint
    assert not picture_sets(own_visits(new), [], seen_fingerprints(run.city_records))[0].unseen
    assert (
        command(f"train --out robot --resume --in-process --steps {run.progress.steps + 1}")[0] == 0
    )


@pytest.mark.parametrize("name", LEARNED)
def test_a_pretrained_agent_acts_as_it_did(name):
    agent = citynav.load_agent(name)
    assert agent.act(observation(name)).shape == (3,)
    np.testing.assert_allclose(agent.logits, V2[name]["logits"], atol=LOGIT_TOLERANCE)


@pytest.mark.parametrize("name", LEARNED)
def test_all_that_follows_the_descriptor_is_as_it_was(name):
    """In float32, and so closely. The view faces west, and the goals are the street's two ends."""
    [city] = (run := open_run(name)).open_cities()
    network = run.weights.build_network()
    goal = torch.tensor(goal_code(city, run.config.task).of(np.array([0, 6])))
    blend, advice = network.retrieve(torch.tensor([V2[name]["descriptor"]] * 2) / 1000, goal)
    if name == "table":
        np.testing.assert_allclose(advice, V2[name]["advice"], atol=1e-3)
    past = torch.tensor([2, 0]), torch.tensor([0.5, 0]), torch.tensor([False, False])
    inputs, state = Inputs.of_step(goal, *past, advice), torch.full((2, *STATE_SHAPE), 0.1)
    logits = network(network.encoder(blend)[None], inputs, state).logits[0]
    np.testing.assert_allclose(logits.detach(), V2[name]["float32_logits"], atol=2e-3)


@pytest.mark.parametrize("name", LEARNED + MAPPED)
def test_a_robot_describes_a_view_and_finds_its_place_as_it_did(name):
    [city] = (run := open_run(name)).open_cities()
    recogniser = recogniser_of(run, city, torch.device("cpu"))
    queries = [recogniser.describe(view) for view in observation(name)["view"]]
    expected = np.divide(V2[name]["descriptor"], 1000)
    np.testing.assert_allclose(queries[1].descriptor, expected, atol=0.04)
    found = np.array([recogniser.database.observe(query).poses[0] for query in queries])
    np.testing.assert_allclose(found[:, :2], city.graph.xy_m[NODES])
    np.testing.assert_allclose(bearing_deg_from_yaw(found[:, 2]), BEARINGS_DEG, atol=12)


@pytest.mark.parametrize(
    ("name", "episodes", "factor"),
    [
        ("run", 32, 3),
        ("board", 128, 1.6),
        ("table", 12, 3),
        ("no_table", 12, 3),
        ("robot", 32, 10),
        *((name, 4, 1.25) for name in MAPPED),
    ],
)
def test_a_run_scores_as_it_did(command, monkeypatch, name, episodes, factor):
    """Actions are sampled, and rounding changes some: the fewer the goals, the wider the bounds."""
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 100)
    score = json.loads(command(f"eval {name} --episodes {episodes} --json")[1])
    assert 1 / factor < score["goal_reward"] / V2[name]["goal_reward"] < factor


def test_the_gridworld_agent_acts_as_it_did():
    (agent := citynav.load_agent("board")).act([0] * 25 + [1, 2])
    np.testing.assert_allclose(agent.logits, V2["board"]["logits"], atol=0.01)


@pytest.mark.parametrize("name", ["table", pytest.param("robot", marks=pytest.mark.system)])
def test_an_exported_agent_acts_as_it_did(command, name):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert command(f"export {name}")[0] == 0
    start = {"last_action": np.zeros(3, np.int64), "last_reward": np.zeros(3, np.float32)}
    start |= {"first": np.ones(3, bool), "state": np.zeros((3, *STATE_SHAPE), np.float32)}
    model = onnxruntime.InferenceSession(f"{name}/agent.onnx")
    [logits] = model.run(["logits"], observation(name) | start)
    np.testing.assert_allclose(logits, V2[name]["logits"], atol=LOGIT_TOLERANCE)


@pytest.mark.parametrize("name", ["run", "board", *LEARNED])
def test_a_run_is_resumed(command, name):
    run = open_run(name)
    progress = V2[name]["progress"] if name in LEARNED else V1["progress"][name]
    spent_s = progress.get("feature_seconds", 0)
    learning = {key: progress[key] - spent_s for key in ("seconds", "survey_seconds")}
    assert asdict(run.progress) == progress | learning | {"feature_seconds": spent_s}
    assert learning_curve(run, 0).steps[-1] == run.progress.steps
    steps = run.progress.steps + run.config.batch_steps
    assert command(f"train --out {name} --resume --in-process --steps {steps}")[0] == 0
    after = open_run(name)
    assert after.progress.steps == steps
    kept = after.weights.under("optimisers.learner.")
    # The first release imitated on pixels. The method that takes over has another optimiser.
    updates = 1 if name == "run" else run.progress.updates + 1
    assert {int(kept[name]) for name in kept if name.endswith(".step")} == {updates}
    assert after.config == run.config.model_copy(update={"steps": steps})
    assert after.config.method == ("guided" if name in LEARNED else "impala")
    assert bool(after.config.shaping) == (name == "run")
    frozen = [each.weights.frozen_part() for each in (run, after)]
    assert name not in LEARNED or frozen[0].metadata == frozen[1].metadata
    before, now = (each.weights.tensors["network.policy.weight"] for each in (run, after))
    assert (now - before).norm() < 0.5 * before.norm()


@pytest.mark.parametrize("name", MAPPED)
def test_a_map_says_why_it_is_neither_resumed_nor_exported(command, name):
    assert "holds a finished map" in command(f"train --out {name} --resume --minutes 1")[2]
    assert "no network to export" in command(f"export {name}")[2]


@pytest.mark.parametrize("name", ["run", "board", *LEARNED, *MAPPED])
def test_the_nodes_that_drive_a_run_are_planned(name):
    pytest.importorskip("rclpy")
    from citynav.ros.bringup.driving import (
        DriveOptions,
        RobotOptions,
        drive_graph,
        robot_graph,
    )

    def planned(graph, options):
        nodes = graph(options, "none")
        return {each.name: each.parameters for node in nodes for each in node.members or [node]}

    assert planned(drive_graph, DriveOptions(run=name))["policy"].run == str(Path(name).resolve())
    if name in LEARNED + MAPPED:
        nodes = planned(robot_graph, RobotOptions(run=name, simulate=True))
        assert nodes["localiser"].city == open_run(name).config.cities[0]
        assert nodes["driver"].guide == ("route" if name in MAPPED else "policy")


@pytest.mark.parametrize("roaming", ["null", "{step_m: 8.0, light: 0.5}"])
def test_a_run_of_format_2_loses_the_setting_roaming(command, roaming):
    """Those of format 1 all have it. The memory of `robot` holds five places for each node."""
    before, config = open_run("robot"), Path("robot/config.yaml")
    write_config(before.folder, before.config)
    config.write_text(f"{config.read_text()}roaming: {roaming}\n")
    assert open_run("robot").config == before.config
    options = f"--config {config} --resume --in-process --steps {before.progress.steps + 1}"
    assert command(f"train --out robot {options}")[0] == 0
    assert "roaming" not in config.read_text()


def test_stored_minutes_lose_the_features_once():
    config, stored = Path("no_table/config.yaml"), V2["no_table"]["progress"]
    config.write_text(
        config.read_text()
        .replace("minutes: null", "minutes: 20")
        .replace("\nsteps: 24000", "\nsteps: null")
    )
    for _ in range(2):
        run = prepare_run(Path("no_table"), resume=True)
        left_s = 60 * run.config.minutes - run.progress.seconds
        assert left_s == pytest.approx(1200 - stored["seconds"]) and stored["feature_seconds"] > 0


def test_an_agent_that_imitated_on_pixels_is_transferred_without_losses_on_its_message(command):
    options = "--transfer-from run --city recorded --set task.goal_radius_m=8 --steps 1"
    assert command(f"train --out new --in-process {options}")[0] == 0
    assert open_run("new").config.auxiliary.direction_cost == 0


def test_a_route_table_is_not_given_to_a_new_run(command):
    for options in ("--transfer-from table", "--config table/config.yaml"):
        status, _, errors = command(f"train --out new --city street --steps 1 {options}")
        assert status == 1 and "route" in errors and not Path("new").exists()


def test_an_old_config_still_means_the_papers_encoder(command):
    steps = open_run("run").progress.steps + 1
    for options in ("--config run/config.yaml --out again --city lane", "--out run --resume"):
        assert command(f"train {options} --in-process --steps {steps}")[0] == 0
    assert open_run("again").config == open_run("run").config
    assert open_run("again").config.network.encoder == "paper"


def test_a_newer_run_is_refused_and_left_alone(command):
    config = Path("run/config.yaml")
    newer = config.read_text().replace("format_version: 1", "format_version: 3\nnovelty: 1")
    config.write_text(newer)
    for line in ("eval run", "train --out run --resume --minutes 1 --in-process"):
        status, _, errors = command(line)
        assert status == 1 and "format version 3, and this citynav reads up to 2: upgrade" in errors
    assert config.read_text() == newer


def test_a_newer_or_truncated_checkpoint_is_refused():
    [path] = list_checkpoints(Path("board"))
    data = path.read_bytes()
    rewrite(path, Weights({}, {"format_version": 2}).to_bytes())
    with pytest.raises(citynav.CitynavError, match="format version 2"):
        citynav.load_agent("board")
    rewrite(path, data[:-1])
    with pytest.raises(citynav.CitynavError, match=f"{path.name} is damaged"):
        citynav.load_agent("board")


@pytest.mark.parametrize(
    "name",
    [
        "lane/panoramas.npy",
        *(f"{run}/checkpoints/00000002.safetensors" for run in ("run", "board")),
    ],
)
def test_zeros_are_noticed_in_files_that_have_no_checksum(name):
    size = (path := Path(name)).stat().st_size
    rewrite(path, path.read_bytes()[: size // 10].ljust(size, b"\0"))
    with pytest.raises(citynav.CitynavError, match=f"{path.name} (is damaged|do not match)"):
        open_city("lane") if name.startswith("lane") else open_run(path.parts[0])
