import logging

import pytest

from citynav.errors import CitynavError
from citynav.perception.backbones import BACKBONES, WEIGHTS_FILE, published_weights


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
