"""A folder whose `poses.csv` says where its pictures were taken."""

from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ImageOps

from citynav.city.cameras.lens import Lens
from citynav.city.cameras.patches import Optics, Patch, patch_of
from citynav.city.cameras.pictures import WHOLE, open_picture
from citynav.city.sources.recording import Decode, Recording, Shot
from citynav.city.sources.source import Reading
from citynav.city.sources.tables import LATITUDE, LONGITUDE, Column, read_table
from citynav.city.views.sizes import Band

_COLUMNS = (Column(("file",)), LATITUDE, LONGITUDE, Column(("headingdeg",), 360))


def read_posed(folder: Path, how: Reading) -> Recording:
    span_deg = how.field_of_view or 360.0
    shots = [
        Shot(name, "", 0.0, lat_deg, lng_deg, heading_deg, span_deg=span_deg)
        for _, (name, lat_deg, lng_deg, heading_deg) in read_table(folder / "poses.csv", _COLUMNS)
    ]

    def decoders(names: Collection[str]) -> Iterator[tuple[str, Decode]]:
        return ((name, partial(_decode, folder / name, span_deg)) for name in names)

    return Recording(folder, shots, decoders)


def _decode(file: Path, span_deg: float, band: Band) -> Patch:
    with open_picture(file) as picture:
        rgb = np.asarray(ImageOps.exif_transpose(picture).convert("RGB"))
    optics: Optics = WHOLE if span_deg == 360 else Lens.ideal(*rgb.shape[1::-1], span_deg)
    return patch_of(rgb, optics, band)
