"""A recording's frames as a robot would have had them, with the poses that its track gives."""

import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from citynav.city.assembly.decoding import Patches, decode_stops
from citynav.city.assembly.headings import checked_headings
from citynav.city.assembly.shots import nothing_usable, usable_shots
from citynav.city.assembly.stops import stops_of
from citynav.city.cameras.rectification import rectified
from citynav.city.geodesy import wrap_deg, yaw_rad_from_bearing
from citynav.city.sources.recording import Recording
from citynav.city.sources.source import Reading, Skipped
from citynav.city.store import City
from citynav.city.views.projection import Projector
from citynav.city.views.sizes import Band
from citynav.robot.odometry import Pose


class Frame(NamedTuple):
    view: np.ndarray  # RGB uint8 [S, S, 3]
    rectified: np.ndarray | None  # the view for keyframes, unless the camera saw too little of it
    pose: Pose  # of the view, in the city's frame
    walk: int  # frames of one walk follow each other with no jump


def replay(
    recordings: Sequence[Recording], how: Reading, city: City, skipped: Skipped
) -> Iterator[Frame]:
    """A frame about every `how.spacing` metres, from the camera that faces most nearly ahead."""
    shots, band = usable_shots(recordings, how, skipped), Band.of(city.panoramas)
    with tempfile.TemporaryFile() as file:
        patches = Patches(file, recordings, shots, band)
        stops, main, turned = decode_stops(stops_of(shots, how.spacing), patches, skipped)
        if not len(stops):
            raise nothing_usable(recordings, skipped)
        middle_deg = checked_headings(stops, main, turned, patches.thumbnails, how)[main]
        facing_deg = stops.ahead_deg(main, middle_deg)
        order = np.lexsort((abs(wrap_deg(shots.mount_deg[main])), stops.owner[main]))
        for index in order[np.unique(stops.owner[main][order], return_index=True)[1]]:
            row = main[index]
            projector = Projector(patches[row].rgb[None], middle_deg[[index]], city.view)
            view = projector.views(np.zeros(1, int), facing_deg[[index]])[0]
            x_m, y_m = city.graph.frame.to_xy_m(shots.lat_deg[row], shots.lng_deg[row])
            pose = Pose(x_m, y_m, float(yaw_rad_from_bearing(facing_deg[index])))
            turn_deg = float(wrap_deg(facing_deg[index] - middle_deg[index]))
            whole = rectified(patches.keyframe(row).unpacked(), turn_deg)
            yield Frame(view, whole, pose, int(stops.walk[stops.owner[row]]))
