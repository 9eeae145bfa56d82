"""Training under a frozen encoder, from cached features."""

import shutil
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import safetensors.torch
import torch

import citynav
from citynav.agents.export import to_onnx
from citynav.agents.network import Inputs
from citynav.agents.weights import DESCRIPTOR
from citynav.city.projection import ViewSettings
from citynav.city.store import open_city, write_city
from citynav.envs.goals import goal_code
from citynav.envs.tasks import TaskSettings
from citynav.errors import CitynavError
from citynav.learning.config import config_layer
from citynav.learning.feature_store import features_file
from citynav.learning.in_process import train_in_process
from citynav.learning.preparation import prepare_run
from citynav.learning.run import open_run
from citynav.learning.trainer import Trainer
from citynav.perception.extraction import extract_features
from citynav.perception.features import CityFeatures, unit


@pytest.fixture
def lane(town, tmp_path, brief_features):
    """So few nodes that their features take no time."""
    nodes = np.sort(np.argsort(town.graph.distances_m(town.graph.xy_m[0]))[:16])
    graph, shape = town.graph.subgraph(nodes), town.panoramas.shape[1:]
    return write_city(tmp_path / "lane", graph, town.landmarks, town.panoramas[nodes], shape)


@pytest.fixture
def train(lane, tmp_path, pretrained):
    def run(name, *settings, config=None, **options):
        settings = [*pretrained, "task.goal_radius_m=10", *settings]
        options = {"cities": [str(lane.path)], "steps": 80} | options
        train_in_process(prepare_run(tmp_path / name, config, settings, **options))
        return open_run(tmp_path / name)

    return run


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "no-models"))


def test_frozen_tensors_are_saved_with_the_run_and_left_out_of_updates(default_run, offline):
    run = open_run(default_run)
    trainer = Trainer(run, torch.device("cpu"))
    assert run.weights.under(DESCRIPTOR) and trainer.weights().frozen_part() is None
    assert trainer.frozen.metadata == run.weights.frozen_part().metadata
    view, goal = np.zeros((84, 84, 3), np.uint8), np.ones(run.weights.metadata["goal_sizes"][0])
    assert citynav.load_agent(default_run).act({"view": view, "goal": goal}) in range(5)


def test_features_are_computed_once_and_again_if_damaged(
    brief_extraction, train, lane, monkeypatch
):
    first = train("first")
    path = features_file(first, lane)
    whole = path.read_bytes()
    path.write_bytes(whole[:-9] + bytes(each ^ 1 for each in whole[-9:]))
    assert features_file(first, lane).read_bytes() == whole
    for name in ("extract_features", "fit_descriptor"):
        monkeypatch.setattr(f"citynav.learning.feature_store.{name}", None)
    again = train("again")
    assert all(torch.equal(v, again.weights.tensors[k]) for k, v in first.weights.tensors.items())


def test_one_other_picture_gives_other_features(train, lane, tmp_path):
    run = train("run")
    before = features_file(run, lane)
    pictures = lane.panoramas * (np.arange(16) != 5)[:, None, None, None]
    other = write_city(tmp_path / "other", lane.graph, lane.landmarks, pictures, pictures.shape[1:])
    assert other.fingerprint == lane.fingerprint and features_file(run, other) != before


def test_offline_the_encoder_changes_and_the_method_does_not(train, offline, caplog):
    config = train("run").config
    assert [each.message.count("\n") for each in caplog.records] == [0]
    assert "training the paper's encoder" in caplog.text
    assert config == train("asked", "network.encoder=paper").config
    assert config.learner.optimiser == "soap" and config.shaping and config.auxiliary
    with pytest.raises(CitynavError, match="cannot be had from Hugging Face"):
        train("guided", config="guided")
    with pytest.raises(CitynavError, match="cannot be had from Hugging Face"):
        train("named", "network.encoder=resnet18")


def test_weights_come_from_a_folder_which_the_run_then_needs_no_more(
    brief_extraction, train, resnet_weights, tmp_path, offline
):
    folder = tmp_path / "weights"
    folder.mkdir()
    with pytest.raises(CitynavError, match=r"has no model\.safetensors"):
        train("run", f"encoder_weights={folder}")
    safetensors.torch.save_file({"other": torch.zeros(1)}, folder / "model.safetensors")
    with pytest.raises(CitynavError, match="does not hold the weights of timm/resnet18"):
        train("run", f"encoder_weights={folder}")
    assert not (tmp_path / "run").exists()
    shutil.copy(resnet_weights, folder / "model.safetensors")
    assert train("run", f"encoder_weights={folder}").config.network.encoder == "resnet18"
    for gone in (folder, tmp_path / "cache"):
        shutil.rmtree(gone)
    assert train("run", config="default", resume=True, steps=160).progress.steps == 160


@pytest.mark.parametrize("encoder", ["paper", "auto"])
def test_the_view_is_saved_with_the_run(train, command, monkeypatch, encoder):
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 20)
    run = train("run", "view={size_px: 50, field_of_view_deg: 45}", f"network.encoder={encoder}")
    assert run.open_cities()[0].views(np.array([0]), np.array([0.0])).shape == (1, 50, 50, 3)
    assert command("eval run --episodes 2 --change mixed --animation a.gif")[0] == 0
    view = {"view_size_px": 50, "view_field_of_view_deg": 45}
    env = gymnasium.make("citynav/Courier-v0", city=run.config.cities[0], goal_radius_m=10, **view)
    assert citynav.load_agent(run.folder).act(env.reset(seed=0)[0]) in range(5)
    with pytest.raises(CitynavError, match=r"not uint8 \(50, 50, 3\)"):
        citynav.load_agent(run.folder).act({"view": np.zeros((84, 84, 3), np.uint8), "goal": []})


def test_visits_are_learned_recorded_and_kept_on_resuming(train, lane, make_visit, capsys):
    visit = make_visit(lane, "inverted", paint=lambda panorama: 255 - panorama)
    run = train("run", config="guided", visits=[str(visit)])
    assert "covers 100%" in capsys.readouterr().err
    assert run.city_records[0].visits == (open_city(visit).fingerprint,)
    features = CityFeatures.read(features_file(run, lane))
    assert len(features.table) == 2
    assert (features.table[0] != features.table[1]).mean() > 0.5
    with pytest.raises(CitynavError, match="cannot change visits"):
        train("run", resume=True, steps=160, visits=[str(make_visit(lane, "other"))])
    with pytest.raises(CitynavError, match="has the pictures of --city"):
        train("twice", visits=[str(lane.path)])


@pytest.mark.parametrize("config", [None, "guided"])
def test_a_transfer_keeps_the_descriptor_and_the_old_citys_agent(train, lane, make_visit, config):
    old = train("old", config=config)
    new = train("new", cities=[str(make_visit(lane, "next"))], transfer_from=str(old.folder))
    kept = old.weights.under("network.")
    assert all(torch.equal(new.weights.under("network.")[k], v) for k, v in kept.items())


def test_without_retrieval_an_agent_keeps_no_views(train, lane):
    run = train("run", "network.retrieval=false")
    assert not run.weights.under("network.encoder.memories.")
    views, network = (
        torch.tensor(lane.views(np.arange(2), np.zeros(2))),
        run.weights.build_network(),
    )
    assert torch.equal(
        network.retrieve(views, torch.zeros(2, 1)).descriptor, network.descriptor(views)
    )


def test_features_take_none_of_the_minutes(lane, tmp_path, pretrained, monkeypatch):
    clock = SimpleNamespace(monotonic=iter([0, 180]).__next__)
    monkeypatch.setattr("citynav.learning.initialisation.time", clock)
    settings = [*pretrained, "task.goal_radius_m=10"]
    run = prepare_run(tmp_path / "run", None, settings, cities=[str(lane.path)], minutes=2)
    assert (run.progress.feature_seconds, run.config.minutes) == (180, 2)
    assert run.progress.of_run(run.config) == 0


@pytest.mark.system
@pytest.mark.parametrize("encoder", ["dinov2", "dinov2_vlad"])
def test_dinov2_is_fitted_and_tells_the_nodes_apart(
    train, lane, dinov2_weights, encoder, monkeypatch
):
    monkeypatch.setattr("citynav.perception.descriptors._LEAST_PATCHES", 4)
    monkeypatch.setattr("citynav.perception.extraction._VLAD_VIEWS", 256)
    run = train("run", f"network.encoder={encoder}", "view.size_px=42")
    views = run.open_cities()[0].views(np.arange(16), np.zeros(16))
    plain, dark = (run.weights.build_descriptor()(torch.tensor(v)) for v in (views, views // 3))
    assert (dark @ plain.T).argmax(dim=1).tolist() == list(range(16))


def test_the_exported_agent_sees_as_the_nodes_do(default_run, town):
    runtime, network = (
        pytest.importorskip("onnxruntime"),
        open_run(default_run).weights.build_network(),
    )
    views, goal = town.views(np.arange(40), np.arange(40) * 9.0), goal_code(town, TaskSettings())
    arrays = {
        "goal": goal.of(np.arange(160, 200)),
        "last_action": np.zeros(40, np.int64),
        "last_reward": np.zeros(40, np.float32),
        "first": np.ones(40, bool),
    }
    state, session = torch.zeros(40, 4, 256), runtime.InferenceSession(to_onnx(network, -1, {}))
    [logits] = session.run(["logits"], arrays | {"view": views, "state": state.numpy()})
    blend, advice = network.retrieve(torch.tensor(views), torch.tensor(arrays["goal"]))
    inputs = Inputs.of_step(*map(torch.tensor, arrays.values()), advice)
    expected = network(network.encoder(blend)[None], inputs, state).logits[0]
    assert np.median(abs(logits - expected.detach().numpy())) < 0.05 * expected.std().item()


def test_the_papers_presets_keep_its_encoder():
    for preset in ("paper", "unguided", "gridworld"):
        assert "encoder" not in config_layer(preset)["network"]


@pytest.mark.parametrize(("exact_nodes", "likeness"), [(40, 0.85), (8, 0.8)])
def test_a_large_citys_other_bearings_are_predicted_better_than_by_blending(
    mapped_run, town, tmp_path, brief_extraction, monkeypatch, exact_nodes, likeness
):
    descriptor, nodes = open_run(mapped_run).weights.build_descriptor(), np.arange(0, 200, 4)
    graph, shape = town.graph.subgraph(nodes), town.panoramas.shape[1:]
    city = write_city(tmp_path / "part", graph, town.landmarks, town.panoramas[nodes], shape)
    monkeypatch.setattr("citynav.perception.extraction._EXACT_NODES", exact_nodes)
    found = unit(extract_features(descriptor, city, [], torch.device("cpu")).table[0])
    unfitted = np.setdiff1d(np.arange(50), np.linspace(0, 49, 24, dtype=int))[:8]
    views = city.views(unfitted.repeat(32), np.tile(np.arange(32) * 11.25, 8))
    exact, found = descriptor(torch.tensor(views)).numpy().reshape(8, 32, 128), found[unfitted]
    gap = 2 if exact_nodes == 40 else 4
    anchors, between = exact[:, ::gap], exact[:, gap // 2 :: gap]
    blended = (unit(anchors + np.roll(anchors, -1, axis=1)) * between).sum(axis=-1).mean()
    assert (found * exact).sum(axis=-1)[:, ::gap].min() > 0.99
    assert (found * exact).sum(axis=-1)[:, gap // 2 :: gap].mean() > max(likeness, blended)


def test_views_that_would_not_overlap_are_not_interpolated(mapped_run, lane, monkeypatch):
    monkeypatch.setattr("citynav.perception.extraction._EXACT_NODES", 2)
    descriptor = open_run(mapped_run).weights.build_descriptor()
    narrow = open_city(lane.path, ViewSettings(field_of_view_deg=25))
    found = unit(extract_features(descriptor, narrow, [], torch.device("cpu")).table[0, 0])
    exact = descriptor(torch.tensor(narrow.views(np.zeros(32, int), np.arange(32) * 11.25)))
    assert (found * exact.numpy()).sum(axis=-1).min() > 0.99
