import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn import functional
from torch.testing import assert_close

from citynav.errors import CitynavError
from citynav.learning.run import open_run
from citynav.perception.backbones import Dinov2Stem, ResNetStem
from citynav.perception.descriptors import RegionDescriptor, standardise
from citynav.perception.encoders import build_encoder
from citynav.perception.extraction import augment
from citynav.perception.retrieval import ViewMemory


@pytest.fixture
def views(town):
    return torch.from_numpy(town.views(np.arange(0, 200, 5), np.arange(40) * 37.0))


def plain_resnet(tensors, pictures):
    """As He et al. describe it, with its batch normalisation."""

    def layer(maps, conv, norm, stride=1):
        weight = tensors[f"{conv}.weight"]
        maps = functional.conv2d(maps, weight, None, stride, weight.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(maps, *(tensors[f"{norm}.{part}"] for part in parts))

    maps = functional.max_pool2d(layer(pictures, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in ("layer1.0", "layer1.1", "layer2.0", "layer2.1"):
        stride = 1 + (block == "layer2.0")
        inner = layer(maps, f"{block}.conv1", f"{block}.bn1", stride).relu()
        if stride == 2:
            maps = layer(maps, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        maps = (maps + layer(inner, f"{block}.conv2", f"{block}.bn2")).relu()
    return maps


@pytest.mark.parametrize("size_px", [84, 45])
def test_the_resnet_is_the_published_one_in_floats_and_nearly_in_integers(
    resnet_weights, views, size_px
):
    tensors = safetensors.torch.load_file(resnet_weights)
    pictures, stem = standardise(views[:, :size_px, :size_px]), ResNetStem(size_px)
    stem.load_published(tensors, pictures)
    expected = plain_resnet(tensors, pictures)
    assert expected.shape[2:] == (stem.side, stem.side)
    assert_close(stem.float_maps(pictures)[-1], expected, atol=1e-3, rtol=1e-3)
    assert functional.cosine_similarity(stem(pictures).flatten(1), expected.flatten(1)).min() > 0.97


_RUN_RESNET = """
import sys
from safetensors.torch import load_file, save_file
from citynav.perception.backbones import ResNetStem

stem, state = ResNetStem(84), load_file(sys.argv[1])
pictures = state.pop("pictures")
stem.load_state_dict(state)
save_file({"maps": stem(pictures).contiguous()}, sys.argv[1])
"""


def test_a_processor_without_vnni_gives_the_same_maps(resnet_weights, views, tmp_path):
    pictures, stem, path = standardise(views[:8]), ResNetStem(84), tmp_path / "tensors"
    stem.load_published(safetensors.torch.load_file(resnet_weights), pictures)
    safetensors.torch.save_file(stem.state_dict() | {"pictures": pictures}, path)
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", _RUN_RESNET, path], env=environment, check=True)
    maps = safetensors.torch.load_file(path)["maps"]
    assert functional.cosine_similarity(maps.flatten(1), stem(pictures).flatten(1)).min() > 0.9999


def test_descriptors_in_integers_are_nearly_those_in_floats(mapped_run, views, monkeypatch):
    descriptor = open_run(mapped_run).weights.build_descriptor()
    in_integers = descriptor(views)
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    assert (in_integers * descriptor(views)).sum(dim=1).mean() > 0.99


def test_the_resnet_follows_a_change_to_its_weights(resnet_weights, views):
    pictures, stem = standardise(views[:2]), ResNetStem(84)
    stem.load_published(safetensors.torch.load_file(resnet_weights), pictures)
    before = stem(pictures)
    stem.weight3.data[:32] = 0
    fresh = ResNetStem(84)
    fresh.load_state_dict(stem.state_dict())
    assert torch.equal(stem(pictures), fresh(pictures)) and not torch.equal(stem(pictures), before)


def test_dinov2_gives_what_transformers_gives(dinov2_weights):
    tensors = safetensors.torch.load_file(dinov2_weights)
    pictures, stem = torch.arange(3 * 84 * 84).div(100).sin().view(1, 3, 84, 84), Dinov2Stem(84)
    stem.load_published(tensors, pictures)
    # Dinov2Model's hidden_states[9][0, 1::12, :2] for these pictures, in transformers 5.27.1.
    expected = torch.tensor([[-0.1584, -0.1329], [-0.2572, 0.1288], [-0.2197, -0.138]])
    assert_close(stem(pictures)[0, :2, ::2, 0].T, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", ["paper", "resnet18", "dinov2", "dinov2_vlad"])
@pytest.mark.parametrize("size_px", [32, 51, 98])
def test_every_encoder_fits_any_view(name, size_px):
    encoder = build_encoder(name, (size_px, size_px, 3), normalise=True)
    if name != "paper":
        with pytest.raises(CitynavError, match="need the frozen_weights"):
            encoder(torch.zeros(1, size_px, size_px, 3, dtype=torch.uint8))
        index = torch.ones(1, 128), torch.tensor([0, 16]), torch.ones(16, 128, dtype=torch.int8)
        encoder.memories.append(ViewMemory(*index))
    features = encoder(torch.randint(256, (3, size_px, size_px, 3), dtype=torch.uint8))
    assert features.shape == (3, encoder.out_features) and features.isfinite().all()


@pytest.mark.parametrize(
    ("width", "start"),
    [
        (4, torch.tensor([0, 1, 3])),
        (128, torch.tensor([0, 200, 3])),
        (128, torch.tensor([0, 1, 9])),
    ],
)
def test_an_index_that_points_outside_itself_is_refused(width, start):
    with pytest.raises(ValueError, match="do not fit"):
        ViewMemory(torch.ones(2, width), start, torch.ones(3, width, dtype=torch.int8))


def test_codes_that_do_not_fit_the_index_are_refused():
    vectors = torch.ones(3, 128, dtype=torch.int8)
    with pytest.raises(ValueError, match="do not fit"):
        ViewMemory(torch.ones(2, 128), torch.tensor([0, 1, 3]), vectors, vectors[:2])


def test_the_papers_encoder_is_two_plain_convolutions_at_an_odd_size():
    encoder = build_encoder("paper", (51, 51, 3), normalise=False)
    views = torch.randint(256, (3, 51, 51, 3), dtype=torch.uint8)
    maps = encoder.conv2(encoder.conv1(views.permute(0, 3, 1, 2) / 255).relu()).relu()
    assert_close(encoder(views), encoder.linear(maps.permute(0, 2, 3, 1).flatten(1)).relu())


def test_the_fit_drops_what_changes_and_keeps_what_tells_places_apart():
    torch.manual_seed(0)
    descriptor, plain = RegionDescriptor(84, "resnet18"), torch.randn(3000, 1024)
    plain[:, 228:] *= 0.01
    noise = torch.randn(3000, 1024) * torch.where(torch.arange(1024) < 100, 3.0, 0.1)
    descriptor.fit(plain, plain + noise)
    weight = descriptor.projection.square().sum(dim=1)
    assert weight[100:228].min() > 100 * weight[:100].max()


def test_a_descriptor_finds_the_place_in_a_changed_view(mapped_run, views):
    descriptor = open_run(mapped_run).weights.build_descriptor()
    changed = torch.from_numpy(augment(views.numpy(), np.random.default_rng(1)))
    similarity = descriptor(changed) @ descriptor(views).T
    assert (similarity.argmax(dim=1) == torch.arange(len(views))).float().mean() > 0.8
    assert descriptor(torch.zeros_like(views)).isfinite().all()
