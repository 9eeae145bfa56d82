"""Finding the place that a photograph shows."""

import numpy as np

from citynav.city.cameras.pictures import is_two_to_one
from citynav.city.cameras.rectification import rectified
from citynav.errors import CitynavError
from citynav.robot.camera import CameraSettings, cut_view, photograph_of
from citynav.robot.recognition import KeyframeRecogniser, Recogniser

ENOUGH_WIDTH_PX = 1024
_FIELDS_DEG, _SPHERE_VIEWS = (45, 55, 65, 75, 90, 105), 8
_KEYFRAME_STRIDE = 2  # verification allows for a zoom and a turn, so fewer views do
# The least score, and its least margins over every place further off than so many metres.
# A few nodes on, a longer lens shows the same.
_BY_VIEWS, _BY_KEYFRAMES = (0.5, {15.0: 0.04, 40.0: 0.08}), (0.8, {15.0: 0.04, 40.0: 0.45})


def node_shown(rgb: np.ndarray, recogniser: Recogniser) -> int:
    """The node from which a photograph `[H, W, 3]` was taken. Its lens need not be known."""
    cameras = [CameraSettings(projection="pinhole", field_of_view_deg=deg) for deg in _FIELDS_DEG]
    if is_two_to_one(rgb.shape[1], rgb.shape[0]):
        cameras += [
            CameraSettings(projection="equirectangular", forward_deg=360 * k / _SPHERE_VIEWS)
            for k in range(_SPHERE_VIEWS)
        ]
    database, city = recogniser.database, recogniser.city
    if isinstance(recogniser, KeyframeRecogniser):
        views = [rectified(*photograph_of(rgb, each)) for each in cameras[1::_KEYFRAME_STRIDE]]
        least_score, least_margins = _BY_KEYFRAMES
    else:
        views = [cut_view(rgb, each, None, city.view).view for each in cameras]
        least_score, least_margins = _BY_VIEWS
    found = [database.observe(recogniser.describe(each)) for each in views if each is not None]
    if not any((each.scores >= least_score).any() for each in found):
        raise CitynavError("the photograph looks like no place in the trained city")
    scores = np.concatenate([each.scores for each in found])
    places_m = np.concatenate([each.poses[:, :2] for each in found])
    away_m = np.linalg.norm(places_m - places_m[scores.argmax()], axis=1)
    unlisted = max(each.usual for each in found)  # the most that a place not retrieved may score
    for beyond_m, margin in least_margins.items():
        if scores.max() - scores[away_m > beyond_m].max(initial=unlisted) < margin:
            raise CitynavError("the photograph looks no more like one place than like another")
    return int(city.graph.distances_m(places_m[scores.argmax()]).argmin())
