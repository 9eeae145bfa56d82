"""A run's descriptor and its cities' features, kept in the user's cache for later runs."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.torch
from xxhash import xxh3_128

from citynav.agents.checkpoint import check_checksum, read_header, with_checksum
from citynav.agents.devices import pick_device
from citynav.city.integrity import checksum
from citynav.city.keyframes import JPEGS, TABLE
from citynav.city.store import City
from citynav.errors import CitynavError
from citynav.files import cache_folder, reading_stored, replace_file
from citynav.learning.run import Run, file_lock
from citynav.perception.backbones import VLAD, onnx_file, published_weights
from citynav.perception.descriptors import Descriptor, build_descriptor
from citynav.perception.extraction import extract_features, fit_descriptor
from citynav.perception.features import CityFeatures, TrainingViews
from citynav.perception.mapping import map_keyframes

_RECIPE = 6  # raise it whenever the same pictures would give other features


def new_descriptor(run: Run, cities: Sequence[City]) -> Descriptor:
    """The run's pretrained descriptor, fitted to those cities unless it is cached."""
    config = run.config
    visits = [[] if city.seen is None else run.open_visits(city) for city in cities]
    backbone, device = config.network.encoder, pick_device(config.device)
    weights = published_weights(backbone, config.encoder_weights)

    def fit() -> bytes:
        fitted = fit_descriptor(backbone, weights, cities, visits, device)
        return safetensors.torch.save(fitted.state_dict())

    others = [part for own in visits for visit in own for part in (visit.source, visit.node)]
    path = _cached("descriptor", [backbone, weights.read_bytes(), *cities, *others], fit)
    descriptor = build_descriptor(config.view.shape, backbone)
    descriptor.load_state_dict(safetensors.torch.load_file(path))
    return descriptor


def features_file(run: Run, city: City, descriptor: Descriptor | None = None) -> Path:
    """The city's cached features, computed if missing, by `descriptor` or the checkpoint's."""
    config, visits = run.config, run.open_visits(city)
    used = descriptor or run.weights.build_descriptor()

    def extract() -> bytes:
        return extract_features(used, city, visits, pick_device(config.device)).to_bytes()

    tensors = [tensor.cpu().numpy() for tensor in used.state_dict().values()]
    seen = [part for visit in visits for part in (visit.source, visit.node)]
    return _cached("features", [*tensors, city, *seen], extract)


def maps_keyframes(run: Run, city: City) -> bool:
    """Whether a robot will recognise the city by keyframes, and not by the views from its nodes."""
    if run.config.place_model == "none" or (city.seen is None and not city.has_keyframes):
        return False
    sources = city, *(visit.source for visit in run.open_visits(city))
    if lacking := [each.path for each in sources if not each.has_keyframes]:
        logging.getLogger(__name__).warning(
            f"{lacking[0]} has no keyframes, so a robot will recognise these streets less well:"
            " if it was recorded, import it again"
        )
    return not lacking


def keyframe_map_file(run: Run, city: City) -> Path:
    """The city's cached map of keyframes, computed if missing."""
    config, visits = run.config, run.open_visits(city)
    onnx = None if config.place_model == "dinov2" else onnx_file(config.place_model).read_bytes()
    weights = published_weights(VLAD, config.place_weights, "place_weights")

    def make() -> bytes:
        found = map_keyframes(city, visits, weights, onnx, pick_device(config.device))
        return safetensors.torch.save(found)

    sources = city, *(visit.source for visit in visits)
    stored = [checksum(each.path / name) for each in sources for name in (TABLE, JPEGS)]
    return _cached("keyframes", [weights.read_bytes(), onnx, city.fingerprint, *stored], make)


def training_views(run: Run, city: City, descriptor: Descriptor | None, seed: int) -> TrainingViews:
    """What training shows of a city: cached features if there is a `descriptor`, else pixels."""
    if descriptor is None:
        return TrainingViews(run.open_visits(city), None, seed, city)
    features = CityFeatures.read(features_file(run, city, descriptor))
    return TrainingViews((), features, seed, error_scale=run.config.world.error_scale(city))


def _cached(kind: str, inputs: Sequence[object], make: Callable[[], bytes]) -> Path:
    """Cache a result in a file named after all its inputs. A damaged file is made again."""
    digest = xxh3_128(seed=_RECIPE)
    for source in inputs:
        parts = [source]
        if isinstance(source, City):
            # A fingerprint samples only a few of the pictures.
            parts = [source.fingerprint, source.view, source.panoramas.swapaxes(1, 2)]
            parts += [] if source.seen is None else [source.seen]
        for part in parts:
            plain = np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else part
            digest.update(plain if isinstance(plain, bytes | memoryview) else repr(plain).encode())
    path = cache_folder() / f"{kind}-{digest.hexdigest()}.safetensors"
    if _is_whole(path):  # which takes no lock, so that the cache may be read-only
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Runs that start together wait for the first, and do not repeat its work.
        with file_lock(path.with_suffix(".lock")):
            if not _is_whole(path):
                contents = with_checksum(make())
                path.parent.mkdir(parents=True, exist_ok=True)  # it may have been deleted meanwhile
                replace_file(path, *contents)
    except OSError as error:
        raise CitynavError(
            f"{path.parent}: {error.strerror}; set CITYNAV_CACHE to a folder that can be written"
        ) from error
    return path


def _is_whole(path: Path) -> bool:
    with suppress(CitynavError), reading_stored(path), path.open("rb") as file:
        return check_checksum(read_header(file), file)
    return False
