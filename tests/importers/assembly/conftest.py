"""Recordings made in memory, of which each picture is cut from a strip of noise."""

from collections import Counter
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest

from citynav.city.cameras.patches import Patch, Photograph
from citynav.city.cameras.pictures import Cover, PictureError
from citynav.city.geodesy import LocalFrame
from citynav.city.view_sizes import DEFAULT_BAND
from citynav.importers.assembly.assemble import assemble_city
from citynav.importers.source import Reading, Recording, Shot, Skipped

FRAME = LocalFrame(-17.0, 180.0)


class Studio:
    frame = FRAME

    def __init__(self, folders):
        self._folders, self.decoded, self.calls = folders, Counter(), 0

    @staticmethod
    def line(start, end, step_m=10):
        return np.linspace(start, end, round(np.hypot(*np.subtract(end, start)) / step_m) + 1)

    @staticmethod
    def scenery(seed):
        """A band whose middle faces north."""
        noise = np.random.default_rng(seed).integers(1, 256, (8, 48, 3), np.uint8)
        return cv2.resize(noise, DEFAULT_BAND, interpolation=cv2.INTER_NEAREST)

    def recording(self, path_m, true_deg=90, told_deg=None, scenes=0, name="a", damaged=(), **more):
        """A shot a second. The angles and `scenes` are one for all shots, or one for each."""
        told_deg = true_deg if told_deg is None else told_deg
        true_deg, told_deg, scenes = (
            np.broadcast_to(each, len(path_m)) for each in (true_deg, told_deg, scenes)
        )
        shots = [
            Shot(str(i), "", i, *FRAME.to_lat_lng(xy_m), told_deg[i])._replace(**more)
            for i, xy_m in enumerate(np.array(path_m, float))
        ]

        def decode(i, band):
            self.decoded[name, i] += 1
            if i in damaged:
                raise PictureError("damaged pictures")
            seen = np.zeros(band.shape[:2], bool)
            seen[:, abs(np.arange(512) - 255.5) * 360 / 512 < shots[i].span_deg / 2] = True
            rgb = np.roll(self.scenery(scenes[i]), -round(true_deg[i] * 512 / 360), axis=1)
            return Patch(rgb * seen[..., None], seen, Photograph(rgb, Cover(0, 0.3125, 1, 0.375)))

        def decoders(names):
            self.calls += 1
            return ((each, partial(decode, int(each))) for each in names)

        return Recording(Path(name), shots, decoders)

    def city(self, *recordings, cut=lambda graph: graph, **how):
        out, self.skipped = self._folders.mktemp("assembled") / "city", Skipped()
        return assemble_city(recordings, out, Reading(**how), cut, DEFAULT_BAND, self.skipped)


@pytest.fixture
def studio(tmp_path_factory):
    return Studio(tmp_path_factory)
