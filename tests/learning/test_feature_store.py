"""The cache of features, when it is read-only or vanishes."""

import shutil

import pytest

from citynav.errors import CitynavError
from citynav.files import cache_folder
from citynav.learning.feature_store import features_file
from citynav.learning.preparation import prepare_run
from citynav.learning.run import open_run
from citynav.perception.features import CityFeatures


def test_a_complete_cache_is_only_read(mapped_run, town, tmp_path, monkeypatch):
    cache = shutil.copytree(cache_folder(), tmp_path / "c", ignore=shutil.ignore_patterns("*.lock"))
    monkeypatch.setenv("CITYNAV_CACHE", str(cache))
    cache.chmod(0o555)
    before = cache.stat().st_mtime_ns  # since the mode does not stop root
    assert prepare_run(tmp_path / "run", "mapped", cities=[str(town.path)]).weights.is_mapped
    assert cache.stat().st_mtime_ns == before


def test_a_cache_that_cannot_be_filled_is_named(mapped_run, town, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CITYNAV_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(CitynavError, match="set CITYNAV_CACHE to a folder that can be written"):
        features_file(open_run(mapped_run), town)


def test_the_cache_may_be_deleted_while_features_are_computed(
    mapped_run, town, tmp_path, monkeypatch
):
    run = open_run(mapped_run)
    known = features_file(run, town)
    monkeypatch.setenv("CITYNAV_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        "citynav.learning.feature_store.extract_features",
        lambda *_: shutil.rmtree(tmp_path / "cache") or CityFeatures.read(known),
    )
    assert features_file(run, town).read_bytes() == known.read_bytes()
