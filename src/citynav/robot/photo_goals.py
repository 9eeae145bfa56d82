"""Finding the place that a photograph shows."""

from collections.abc import Callable

import numpy as np

from citynav.city.cameras.pictures import is_two_to_one
from citynav.city.views.projection import ViewSettings
from citynav.errors import CitynavError
from citynav.perception.view_map import ViewMap
from citynav.robot.camera import CameraSettings, cut_view

ENOUGH_WIDTH_PX = 1024
_FIELDS_DEG = (45, 55, 65, 75, 90, 105)
_SPHERE_VIEWS = 8
_CANDIDATES, _LEAST_SIMILARITY = 128, 0.5
# Over every place further off than so many metres. A few nodes on, a longer lens shows the same.
_LEAST_MARGINS = {15.0: 0.04, 40.0: 0.08}


def node_shown(
    rgb: np.ndarray,
    view_map: ViewMap,
    describe: Callable[[np.ndarray], np.ndarray],
    view: ViewSettings,
) -> int:
    """The node from which a photograph `[H, W, 3]` was taken. Its lens need not be known."""
    cameras = [CameraSettings(projection="pinhole", field_of_view_deg=deg) for deg in _FIELDS_DEG]
    if is_two_to_one(rgb.shape[1], rgb.shape[0]):
        cameras += [
            CameraSettings(projection="equirectangular", forward_deg=360 * k / _SPHERE_VIEWS)
            for k in range(_SPHERE_VIEWS)
        ]
    views = (cut_view(rgb, camera, None, view).view for camera in cameras)
    found = [view_map.matches(describe(each), _CANDIDATES) for each in views]
    nodes, _, similarity = map(np.concatenate, zip(*found, strict=True))
    best = int(nodes[similarity.argmax()])
    away_m = view_map.graph.distances_m(view_map.graph.xy_m[best])[nodes]
    if similarity.max() < _LEAST_SIMILARITY:
        raise CitynavError("the photograph looks like no place in the trained city")
    for beyond_m, margin in _LEAST_MARGINS.items():
        if similarity.max() - similarity[away_m > beyond_m].max(initial=0) < margin:
            raise CitynavError("the photograph looks no more like one place than like another")
    return best
