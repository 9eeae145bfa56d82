"""Saving and loading the numbered checkpoints of a run: safetensors files with a checksum."""

import io
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

import torch
from pydantic import ConfigDict, Field, StrictInt
from xxhash import xxh3_128

from citynav.agents.mapped import CityMap
from citynav.agents.network import HIDDEN, CityNav, NetworkSettings
from citynav.agents.weights import CityRecord, Weights
from citynav.city.projection import PAPER_VIEW, ViewSettings
from citynav.envs.goals import require_listed_landmarks
from citynav.envs.grid import Board
from citynav.errors import CitynavError
from citynav.files import (
    check_format,
    json_object,
    make_subfolder,
    reading_stored,
    replace_file,
    writing,
)
from citynav.perception.encoders import Encoder
from citynav.settings import Settings, validate
from citynav.user_classes import require_trusted

FORMAT_VERSION = 1
CHECKPOINT_FOLDER = "checkpoints"
MAX_CHECKPOINT_MB = 4096
MAX_METADATA_VALUES = 200_000  # each may become an error of its own when they are validated
_KEPT, _DIGITS = 3, 8
MAX_PATHWAYS = 256  # a run has up to 16 cities, and each transfer keeps those before it
_USERS_LAYERS = "network.encoder.module."
_MATRIX = re.compile(r"network\.(?!encoder\.module\.).*\.(weight\w*|projection)")
_MAX_HEADER_MB = 16
_METADATA, _CHECKSUM = "__metadata__", "checksum"
_LENGTH_BYTES = 8
_CHUNK_BYTES = 2**20

Header = dict[str, Any]
_Count = Annotated[int, Field(strict=True, ge=0, le=2**53)]
_Seconds = Annotated[float, Field(strict=True, ge=0, le=1e12)]


class _Progress(Settings):
    steps: _Count
    updates: _Count
    seconds: _Seconds
    survey_views: _Count
    survey_seconds: _Seconds
    feature_seconds: _Seconds = 0.0


class _Metadata(Settings):
    model_config = ConfigDict(extra="ignore")

    network: NetworkSettings
    goal_sizes: list[Annotated[StrictInt, Field(ge=1)]] = Field(min_length=1)
    board: Board | None
    view: ViewSettings = PAPER_VIEW
    agent: Literal["mapped"] | None = None
    extra_loss: str | None = None
    version: _Count
    progress: _Progress
    locales: list[CityRecord]
    frozen_digest: None = None  # only partial weights, as sent on a topic, have one


def list_checkpoints(run: Path) -> list[Path]:
    """List a run's checkpoints, oldest first."""
    return sorted(run.glob(f"{CHECKPOINT_FOLDER}/{'[0-9]' * _DIGITS}.safetensors"))


def save_checkpoint(run: Path, weights: Weights) -> None:
    weights.check_finite()
    make_subfolder(run / CHECKPOINT_FOLDER)
    earlier = list_checkpoints(run)
    number = int(earlier[-1].stem) + 1 if earlier else 1
    if number >= 10**_DIGITS:
        raise CitynavError(f"{earlier[-1]} has the last possible number: give it a lower one")
    path = run / CHECKPOINT_FOLDER / f"{number:0{_DIGITS}}.safetensors"
    versioned = Weights(weights.tensors, weights.metadata | {"format_version": FORMAT_VERSION})
    parts = with_checksum(versioned.to_bytes())
    if sum(map(len, parts)) > MAX_CHECKPOINT_MB * 2**20:
        raise CitynavError(
            f"{path} would be larger than the {MAX_CHECKPOINT_MB:,} MB allowed:"
            " use fewer or smaller cities, or fewer visits"
        )
    replace_file(path, *parts)
    for old in [*earlier, path][:-_KEPT]:
        with writing(old):
            old.unlink()


def load_checkpoint(run: str | os.PathLike[str]) -> Weights:
    """A run's newest checkpoint, or the checkpoint file named."""
    run = Path(run)
    paths = [run] if run.is_file() else list_checkpoints(run)
    if not paths:
        cause = "it has no checkpoint" if run.exists() else "no such folder"
        raise CitynavError(f"{run} is not a trained run: {cause}")
    advice = "; delete it to use the one before" if len(paths) > 1 else ""
    with reading_stored(paths[-1], MAX_CHECKPOINT_MB, advice) as path, path.open("rb") as file:
        header = read_header(file)
        metadata = json_object(header[_METADATA]["citynav"].encode(), MAX_METADATA_VALUES)
        check_format(path, metadata["format_version"], FORMAT_VERSION)
        has_checksum = check_checksum(header, file)
        _check_metadata(metadata)
        file.seek(0)
        weights = Weights.from_bytes(file.read())
        require_trusted(weights.class_names, run)
        _check_tensors(weights)
        if not has_checksum:
            _check_not_blanked(weights)
    return weights


def with_checksum(data: bytes) -> tuple[bytes, memoryview]:
    """The header and the tensors of the safetensors `data`, with a checksum added to the header."""
    header = read_header(file := io.BytesIO(data))
    tensors = memoryview(data)[file.tell() :]
    header[_METADATA] = header.get(_METADATA, {}) | {_CHECKSUM: _checksum(header, file)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text, tensors


def read_header(file: BinaryIO) -> Header:
    """Read a safetensors header, check the file's size against it, and stop at the tensors."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if length > _MAX_HEADER_MB * 2**20:
        raise ValueError(f"its header is larger than the {_MAX_HEADER_MB} MB allowed")
    header = json_object(file.read(length))
    ends = (each["data_offsets"][1] for name, each in header.items() if name != _METADATA)
    if (wanted := _LENGTH_BYTES + length + max(ends, default=0)) != size:
        raise ValueError(f"it has {size:,} bytes, and its header describes {wanted:,}")
    return header


def check_checksum(header: Header, file: BinaryIO) -> bool:
    """Call after `read_header`. Returns whether there is a checksum, and raises if it is wrong."""
    stored = header.get(_METADATA, {}).get(_CHECKSUM)
    if stored is not None and stored != _checksum(header, file):
        raise ValueError("it does not match its checksum")
    return stored is not None


def _checksum(header: Header, file: BinaryIO) -> str:
    metadata = {key: text for key, text in header.get(_METADATA, {}).items() if key != _CHECKSUM}
    digest = xxh3_128(json.dumps(header | {_METADATA: metadata}, sort_keys=True).encode())
    while chunk := file.read(_CHUNK_BYTES):
        digest.update(chunk)
    return digest.hexdigest()


def _check_metadata(metadata: dict[str, Any]) -> None:
    locales = metadata["locales"]
    if isinstance(locales, list):
        if len(locales) > MAX_PATHWAYS:
            raise ValueError(f"it has more than the {MAX_PATHWAYS} cities allowed")
        for each in locales:
            require_listed_landmarks(each.get("task") if isinstance(each, dict) else None)
    try:
        found = validate(_Metadata, metadata)
    except CitynavError as error:
        raise ValueError(f"in its metadata, {error}") from error
    if metadata["board"]:
        if found.goal_sizes != [2] or found.locales or found.agent:
            raise ValueError("its metadata mix GridWorld with a city")
    elif len(found.goal_sizes) != len(found.locales):
        raise ValueError("its goal_sizes and its locales are not as many")


def _check_tensors(weights: Weights) -> None:
    """Raise unless the tensors are finite, and are those that the metadata describe."""
    if name := weights.first_not_finite():
        raise ValueError(f"{name} is not finite")
    if weights.is_mapped:
        weights.build_descriptor()
        for index, goal_size in enumerate(weights.metadata["goal_sizes"]):
            city_map = CityMap.from_tensors(weights.under(f"maps.{index}."))
            if len(city_map.code_projection) != goal_size:
                raise ValueError("its goal_sizes do not fit its maps")
        return
    for name, shape in _unbounded_shapes(weights).items():
        if (weights.tensors[name].shape, weights.tensors[name].dtype) != (shape, torch.float32):
            raise ValueError(f"{name} does not have the shape that its metadata describe")
    network = weights.build_network()
    for name, tensor in network.state_dict(prefix="network.").items():
        if weights.tensors[name].dtype != tensor.dtype and not name.startswith(_USERS_LAYERS):
            raise ValueError(f"{name} is not {tensor.dtype}")
    if network.descriptor:
        _check_retrieval(network, weights)
    elif network.settings.route_table:
        raise ValueError("it has a route table, and no pretrained encoder")


def _check_not_blanked(weights: Weights) -> None:
    """In an older file without a checksum, look for the zeros that a failed copy leaves."""
    for name, tensor in weights.tensors.items():
        if name.startswith("maps.") and name.endswith(".table"):
            rows = weights.tensors[name.removesuffix("table") + "rows"]
            whole = tensor.any(dim=-1).flatten()[rows].all()
        elif name.startswith("network.encoder.memories.") and tensor.dtype == torch.int8:
            whole = tensor.any(dim=-1).all()
        elif _MATRIX.fullmatch(name) and tensor.dim() > 1:
            whole = tensor.any()
        else:
            continue
        if not whole:
            raise ValueError(f"{name} has been overwritten with zeros")


def _unbounded_shapes(weights: Weights) -> dict[str, tuple[int, ...]]:
    """The tensors whose sizes the metadata choose. Checking them first bounds the memory used."""
    shapes: dict[str, tuple[int, ...]] = {}
    for index, size in enumerate(weights.metadata["goal_sizes"]):
        shapes[f"network.pathways.{index}.code_whitening"] = size, size
        shapes[f"network.pathways.{index}.lstm.weight_hh_l0"] = 4 * HIDDEN, HIDDEN
    if (board := weights.board) and NetworkSettings(**weights.metadata["network"]).vision:
        inputs = board.surroundings_size * len(board.surroundings_values)
        shapes["network.encoder.linear.weight"] = Encoder.out_features, inputs
    return shapes


def _check_retrieval(network: CityNav, weights: Weights) -> None:
    """Check the stored views and route tables, whose shapes come from the file itself."""
    if bool(weights.under("network.encoder.memories.")) != network.settings.retrieval:
        raise ValueError("the memories of its encoder do not fit its metadata")
    tables = [network.route_table(index) for index in range(len(network.goal_sizes))]
    sizes = [len(table.goal_features.mean) for table in tables if table]
    if sizes != (network.goal_sizes if network.settings.route_table else []):
        raise ValueError("its route tables do not fit its metadata")
