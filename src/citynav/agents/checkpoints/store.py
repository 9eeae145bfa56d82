"""The numbered checkpoints in a run's folder."""

import os
from pathlib import Path

from citynav.agents.checkpoints.city_records import city_records_of
from citynav.agents.checkpoints.weights import Weights
from citynav.agents.policies.trained import check_layout
from citynav.errors import CitynavError
from citynav.files import check_format, reading, replace_file
from citynav.user_classes import require_trusted

FORMAT_VERSION = 1
_KEPT = 3


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    return sorted(run.glob("checkpoints/" + "[0-9]" * 8 + ".safetensors"))


def save_checkpoint(run: Path, weights: Weights) -> None:
    weights.check_finite()
    earlier = list_checkpoints(run)
    path = run / "checkpoints" / f"{int(earlier[-1].stem) + 1 if earlier else 1:08}.safetensors"
    path.parent.mkdir(exist_ok=True)
    versioned = Weights(weights.tensors, weights.metadata | {"format_version": FORMAT_VERSION})
    replace_file(path, versioned.to_bytes())
    for old in [*earlier, path][:-_KEPT]:
        old.unlink()


def load_checkpoint(run: str | os.PathLike[str]) -> Weights:
    """A run's newest checkpoint, or the checkpoint file named."""
    run = Path(run)
    paths = [run] if run.is_file() else list_checkpoints(run)
    if not paths:
        cause = "it has no checkpoint" if run.exists() else "no such folder"
        raise CitynavError(f"{run} is not a trained run: {cause}")
    advice = "; delete it to use the one before" if len(paths) > 1 else ""
    with reading(paths[-1], advice) as path:
        weights = Weights.from_bytes(path.read_bytes())
        check_format(path, weights.metadata["format_version"], FORMAT_VERSION)
        require_trusted(weights.class_names, run)
        check_layout(weights)
        city_records_of(weights)
    return weights
