"""Finding a pretrained backbone's weights: on Hugging Face, or in a folder."""

import logging
from pathlib import Path

from citynav.errors import CitynavError
from citynav.perception.descriptor import BACKBONES

WEIGHTS_FILE = "model.safetensors"


def published_weights(backbone: str, folder: str | None = None) -> Path:
    """Their file. Hugging Face is asked only if its client has no copy of that revision yet."""
    repository, revision = BACKBONES[backbone].repository, BACKBONES[backbone].revision
    if folder is not None:
        path = Path(folder).expanduser()
        path = path if path.is_file() else path / WEIGHTS_FILE
        if not path.is_file():
            raise CitynavError(f"encoder_weights: {folder} has no {WEIGHTS_FILE} of {repository}")
        return path
    # It is slow to import, and a trained agent has no use for it.
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(kept := try_to_load_from_cache(repository, WEIGHTS_FILE, revision=revision), str):
        return Path(kept)
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it warns at every retry
    try:
        return Path(hf_hub_download(repository, WEIGHTS_FILE, revision=revision))
    except Exception as error:  # the client lets its HTTP library's errors through
        raise CitynavError(
            f"the weights of {repository} cannot be had from Hugging Face ({type(error).__name__}),"
            " and no folder is set as encoder_weights"
        ) from error
    finally:
        logger.setLevel(level)
