import logging

import pytest
import safetensors.torch
import torch

from citynav.errors import CitynavError
from citynav.perception.backbones import (
    BACKBONES,
    WEIGHTS_FILE,
    Dinov2Values,
    onnx_file,
    published_weights,
)


@pytest.fixture
def cached(monkeypatch, tmp_path):
    """Puts a revision of a backbone into an empty cache of the hub's, as its newest."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: pytest.fail("the hub was asked"))

    def put(backbone, revision):
        folder = tmp_path / f"models--{BACKBONES[backbone].repository.replace('/', '--')}"
        path = folder / "snapshots" / revision / WEIGHTS_FILE
        for file in (path, folder / "refs" / "main"):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(revision)
        return path

    return put


@pytest.mark.parametrize("backbone", BACKBONES)
def test_the_pinned_revision_is_taken_from_the_cache_and_not_a_newer_one(cached, backbone):
    pinned = cached(backbone, BACKBONES[backbone].revision)
    cached(backbone, "f" * 40)
    assert published_weights(backbone) == pinned


def test_a_failed_download_leaves_the_hubs_logger_as_it_was(cached, monkeypatch, caplog):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    caplog.set_level(logging.INFO, "huggingface_hub")
    cached("resnet18", "f" * 40)
    with pytest.raises(CitynavError, match="cannot be had from Hugging Face"):
        published_weights("resnet18")
    assert logging.getLogger("huggingface_hub").level == logging.INFO


def test_a_place_model_on_the_hub_is_named_by_repository_revision_and_file(cached):
    weights = cached("dinov2", "a" * 40)
    assert onnx_file(f"hf://facebook/dinov2-small/{WEIGHTS_FILE}") == weights
    (default := weights.with_name("model.onnx")).touch()
    cached("dinov2", "b" * 40)
    assert onnx_file(f"hf://facebook/dinov2-small@{'a' * 40}") == default


def test_dinov2s_values_are_those_of_transformers_and_nearly_so_in_integers(
    dinov2_weights, monkeypatch
):
    pictures, model = torch.arange(3 * 84 * 112).div(100).sin().view(1, 3, 84, 112), Dinov2Values()
    model.load_published(safetensors.torch.load_file(dinov2_weights), pictures)
    integers, in_a_batch = model(pictures), model(torch.cat([pictures, 9 * pictures]))[:1]
    monkeypatch.setattr("citynav.perception.backbones._takes_integers", lambda _: False)
    # The output [0, 1::16, :2] of the value projection in Dinov2Model's encoder.layer[11], for
    # these pictures, in transformers 5.27.1.
    expected = torch.tensor([[-0.2698, -0.883], [-0.5307, 0.1909], [-0.1805, 0.2925]])
    torch.testing.assert_close(model(pictures)[0, :2, ::2, 0].T, expected, atol=5e-3, rtol=0)
    assert torch.cosine_similarity(integers, model(pictures)).mean() > 0.95
    assert torch.cosine_similarity(integers, in_a_batch).mean() > 0.99
