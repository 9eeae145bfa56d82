"""A recorded city's pictures as its cameras took them, each with its own lens and pose."""

import io
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from pydantic import ConfigDict, TypeAdapter

from citynav.city import integrity
from citynav.city.cameras.patches import Lens, Optics, Photograph, Tilt
from citynav.city.cameras.pictures import PictureError, open_picture
from citynav.errors import CitynavError
from citynav.files import reading_stored

TABLE, JPEGS = "keyframes.npz", "keyframes.npy"
_QUALITY = 92
_MAX_PIXELS = 2**24
_OPTICS: TypeAdapter[Optics] = TypeAdapter(Optics, config=ConfigDict(allow_inf_nan=False))


class Packed(NamedTuple):
    """A `Photograph` in the form in which it is stored."""

    jpeg: bytes
    optics: Optics
    tilt: Tilt

    @classmethod
    def of(cls, photograph: Photograph) -> "Packed":
        rgb, optics, tilt = photograph.reduced()
        bgr = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
        jpeg = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, _QUALITY])[1]
        return cls(jpeg.tobytes(), optics, tilt)

    def unpacked(self) -> Photograph:
        with open_picture(io.BytesIO(self.jpeg)) as picture:
            if picture.format != "JPEG" or picture.width * picture.height > _MAX_PIXELS:
                raise PictureError("not the JPEG of a keyframe")
            return Photograph(np.asarray(picture.convert("RGB")), self.optics, self.tilt)


class KeyframePoses(NamedTuple):
    """Where K keyframes were taken. Each field is `[K]`."""

    lat_deg: np.ndarray
    lng_deg: np.ndarray
    bearing_deg: np.ndarray  # of the picture's middle
    ahead_deg: np.ndarray  # of a sphere's travel, and otherwise of the middle too
    sequence: np.ndarray  # one camera's pictures along one stretch share their number


class Keyframes:
    """The keyframes stored in `folder`. A picture is decoded when it is indexed."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / JPEGS
        with reading_stored(self._path):
            self.jpegs = integrity.mapped_bytes(self._path)
        with integrity.stored_archive(folder / TABLE) as arrays:
            self.poses = KeyframePoses(*(arrays[name] for name in KeyframePoses._fields))
            self._tilt_deg, self._camera = arrays["tilt_deg"], arrays["camera"]
            self._starts = arrays["starts"]
            self._optics = [_checked(_OPTICS.validate_json(each)) for each in arrays["optics"]]
            self._check()

    def __len__(self) -> int:
        return len(self._camera)

    def __getitem__(self, index: int) -> Photograph:
        jpeg = self.jpegs[self._starts[index] : self._starts[index + 1]].tobytes()
        try:
            return Packed(jpeg, self.optics(index), Tilt(*self._tilt_deg[index])).unpacked()
        except PictureError as error:
            raise CitynavError(f"{self._path} is damaged: keyframe {index}: {error}") from error

    def optics(self, index: int) -> Optics:
        return self._optics[self._camera[index]]

    def _check(self) -> None:
        if not (count := len(self)) or self.jpegs.ndim != 1:
            raise ValueError(f"it does not fit {JPEGS}")
        for name, array in self.poses._asdict().items():
            dtypes = integrity.WHOLE if name == "sequence" else integrity.FLOAT
            largest = 90 if name == "lat_deg" else np.inf
            integrity.check_numbers(name, array, (count,), largest, dtypes)
        integrity.check_numbers("tilt_deg", self._tilt_deg, (count, 2), np.inf, integrity.FLOAT)
        integrity.check_rows("camera", self._camera, (count,), len(self._optics))
        integrity.check_starts(self._starts, count, len(self.jpegs))
        if not np.diff(self._starts).all():
            raise ValueError("a keyframe is empty")


def write_keyframes(folder: Path, poses: KeyframePoses, pictures: Iterable[Packed]) -> None:
    cameras: dict[str, int] = {}
    camera, tilt_deg, starts = [], [], [0]
    with (folder / JPEGS).open("wb") as file:
        integrity.write_bytes_header(file, (0,))
        for jpeg, optics, tilt in pictures:
            starts.append(starts[-1] + file.write(jpeg))
            optics_json = json.dumps(optics, default=np.generic.item)
            camera.append(cameras.setdefault(optics_json, len(cameras)))
            tilt_deg.append(tilt)
        integrity.write_bytes_header(file, (starts[-1],))
    np.savez(
        folder / TABLE,
        **poses._asdict(),
        tilt_deg=np.array(tilt_deg, float),
        camera=camera,
        optics=list(cameras),
        starts=starts,
    )


def _checked(optics: Optics) -> Optics:
    if isinstance(optics, Lens):
        if len(optics.matrix) != 9:
            raise ValueError("a lens's matrix is not 3 by 3")
        return optics.checked()
    if not (0 < optics.width <= 2 and 0 < optics.height <= 2):
        raise ValueError("a keyframe covers an impossible part of the sphere")
    return optics
