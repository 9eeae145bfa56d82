"""One shot of a folder: its files, its tags, and how it is decoded."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ImageOps

from citynav.city.cameras.cubes import faces_of, grid_of, sphere_of
from citynav.city.cameras.looks import is_twin_fisheye
from citynav.city.cameras.patches import Optics, Patch, enough_px, patch_of
from citynav.city.cameras.pictures import WHOLE, PictureError, open_picture
from citynav.city.views.sizes import Band
from citynav.importers.photos.files import UNSTITCHED
from citynav.importers.photos.tags import Tags

_PREVIEW_PX, _SAMPLES = 512, 4


class Photo(NamedTuple):
    name: str
    files: tuple[Path, ...]  # one, or a cube's six faces
    tags: Tags
    optics: Optics | None = None  # None until it is known
    is_cube: bool = False
    span_deg: float = 360.0

    def with_tags(self, **changed: object) -> "Photo":
        return self._replace(tags=self.tags._replace(**changed))  # type: ignore[arg-type]

    def decode(self, band: Band) -> Patch:
        assert self.optics is not None
        if self.is_cube:
            return patch_of(self._cube(enough_px(WHOLE, band)[0]), WHOLE, band, self.tags.tilt)
        rgb = _rgb(self.files[0], self.tags.size, enough_px(self.optics, band)[0])
        if self.optics == WHOLE and is_twin_fisheye(rgb):
            raise PictureError(UNSTITCHED)
        return patch_of(rgb, self.optics, band, self.tags.tilt)

    def preview(self) -> np.ndarray | None:
        """RGB, decoded small. None of a damaged file, which is named when it is decoded."""
        with suppress(PictureError):
            return _rgb(self.files[0], self.tags.size, _PREVIEW_PX)
        return None

    def _cube(self, width_px: int) -> np.ndarray:
        size, side_px = self.tags.size, width_px // 3
        if grid := grid_of(*size):
            return sphere_of(faces_of(_rgb(self.files[0], size, side_px * grid[0]), grid), width_px)
        return sphere_of([_rgb(file, size, side_px) for file in self.files], width_px)


def _rgb(file: Path, upright_size: tuple[int, int], width_px: int) -> np.ndarray:
    """Upright, and at least that wide if it can be. A large JPEG is decoded at a fraction."""
    with open_picture(file) as picture:
        width, height = (max(1, n * width_px // upright_size[0]) for n in picture.size)
        picture.draft("RGB", (width, height))
        return np.asarray(ImageOps.exif_transpose(picture).convert("RGB"))


def grouped(photos: Iterable[Photo], key: Callable[[Photo], Hashable]) -> list[list[Photo]]:
    groups = defaultdict(list)
    for photo in photos:
        groups[key(photo)].append(photo)
    return list(groups.values())


def sample(photos: Sequence[Photo]) -> list[Photo]:
    """A few, from the first to the last."""
    return [photos[i] for i in np.unique(np.linspace(0, len(photos) - 1, _SAMPLES).astype(int))]
