"""Pictures from a server, kept on the disk so that an import that stopped can resume."""

import hashlib
import io
import uuid
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ImageOps

from citynav.city.cameras.pictures import PictureError, open_picture
from citynav.errors import CitynavError
from citynav.files import cache_folder, require_no_link
from citynav.importers.panoramax.client import Client, Unavailable

MAX_FAILURES = 5  # in a row, after which it is the server that fails and not a picture


class Downloads:
    def __init__(self, client: Client) -> None:
        self._client, self._folder, self._failures = client, cache_folder() / "panoramax", 0

    def rgb(self, url: str, least_px: int) -> np.ndarray:
        """Upright, `[H, W, 3]`. A large JPEG is decoded smaller, down to `least_px` a side."""
        file = self._folder / hashlib.sha256(url.encode(errors="replace")).hexdigest()
        with suppress(PictureError, OSError):
            if file.is_file():
                return _decoded(file, least_px)
        require_no_link(self._folder)
        data = self._fetched(url)
        rgb = _decoded(io.BytesIO(data), least_px)
        self._keep(file, data)
        return rgb

    def _fetched(self, url: str) -> bytes:
        cause = "no answer"
        if self._failures < MAX_FAILURES:
            try:
                data = self._client.fetch(url)
            except Unavailable as error:
                self._failures, cause = self._failures + 1, str(error)
            else:
                self._failures = 0
                return data
        if self._failures < MAX_FAILURES:
            raise PictureError(f"not downloaded: {cause}")
        raise CitynavError(
            f"{MAX_FAILURES} downloads in a row failed, up to {url!r} ({cause}): the same command"
            " resumes with the pictures that are missing"
        )

    def _keep(self, file: Path, data: bytes) -> None:
        # Another import may be fetching the same picture, so the draft's name is not fixed.
        draft = file.with_name(f".{uuid.uuid4().hex}.draft")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("xb") as opened:
                    opened.write(data)
                draft.replace(file)
            finally:
                draft.unlink(missing_ok=True)
        except OSError as error:
            raise CitynavError(
                f"{self._folder}: {error.strerror}; set CITYNAV_CACHE to a folder that can be"
                " written"
            ) from error


def _decoded(file: Path | io.BytesIO, least_px: int) -> np.ndarray:
    with open_picture(file) as picture:
        picture.draft("RGB", (least_px, least_px))
        return np.asarray(ImageOps.exif_transpose(picture).convert("RGB"))
