"""The numbered checkpoints in a run's folder."""

import os
from pathlib import Path

from citynav.agents.checkpoints.checks import check_metadata, check_not_blanked, check_tensors
from citynav.agents.checkpoints.tensor_files import (
    METADATA,
    check_checksum,
    read_header,
    with_checksum,
)
from citynav.agents.checkpoints.weights import Weights
from citynav.errors import CitynavError
from citynav.files import (
    check_format,
    json_object,
    make_subfolder,
    reading_stored,
    replace_file,
    writing,
)
from citynav.user_classes import require_trusted

FORMAT_VERSION = 1
CHECKPOINT_FOLDER = "checkpoints"
MAX_CHECKPOINT_MB = 4096
MAX_METADATA_VALUES = 200_000  # each may become an error of its own when they are validated
_KEPT, _DIGITS = 3, 8


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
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
        metadata = json_object(header[METADATA]["citynav"].encode(), MAX_METADATA_VALUES)
        check_format(path, metadata["format_version"], FORMAT_VERSION)
        has_checksum = check_checksum(header, file)
        check_metadata(metadata)
        file.seek(0)
        weights = Weights.from_bytes(file.read())
        require_trusted(weights.class_names, run)
        check_tensors(weights)
        if not has_checksum:
            check_not_blanked(weights)
    return weights
