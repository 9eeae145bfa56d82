"""The lens that took a topic's pictures, from `camera_info`."""

import re
from typing import Any

import numpy as np

from citynav.city.cameras.lens import Lens
from citynav.importers.bags.bag import INFO, Bag

_MODELS = {
    "": "plumb_bob",
    "radtan": "plumb_bob",
    "fisheye": "equidistant",
    "kannala_brandt": "equidistant",
}
_RECTIFIED = re.compile(r"(?<![a-z])(rect|undistort)")


def read_infos(bag: Bag) -> dict[str, Any]:
    """Of each topic, an early message that is calibrated if any is."""
    infos = {}
    for topic in bag.topics(INFO):
        for info in bag.messages(topic, 20):
            infos[topic] = info
            if _field(info, "k").any():
                break
    return infos


def info_of(topic: str, frame: str, infos: dict[str, Any]) -> Any:
    """The one beside the pictures, or else one of their frame; None if there is neither."""
    stem = topic.removesuffix("/compressed")
    same_frame = [name for name, info in infos.items() if frame and info.header.frame_id == frame]
    near = [
        name
        for folder in (stem, stem.rpartition("/")[0])
        for name in infos
        if name.rpartition("/")[0] == folder
    ]
    # Topics such as /pano and /front share a namespace, but not its camera_info.
    by_name = near if "image" in stem.rpartition("/")[2] else [n for n in near if stem + "/" in n]
    found = [name for name in near if name in same_frame] or by_name or same_frame
    return infos[found[0]] if found else None


def is_second_of_stereo(info: Any) -> bool:
    return info is not None and bool(_field(info, "p")[3])


def is_spherical(info: Any) -> bool:
    return info is not None and info.distortion_model.lower() in ("equirectangular", "spherical")


def is_calibrated(info: Any) -> bool:
    """A driver without a calibration publishes a matrix of zeros, or the identity."""
    return info is not None and bool(_field(info, "k")[0] > 1) and not is_spherical(info)


def calibrated_lens(info: Any, topic: str, size: tuple[int, int]) -> Lens:
    """For pictures of that width and height. A ValueError says why there is none."""
    if info is None:
        raise ValueError("it has no camera_info")
    matrix, model = _field(info, "k").reshape(3, 3), info.distortion_model.lower()
    model, distortion = _MODELS.get(model, model), _field(info, "d")
    if not is_calibrated(info):
        raise ValueError("its camera_info is not calibrated")
    if _RECTIFIED.search(topic.lower()):
        projection, model, distortion = _field(info, "p").reshape(3, 4), "", np.zeros(0)
        matrix = projection[:, :3] if projection[0, 0] > 0 else matrix
    if model == "equidistant" and not distortion[4:].any():
        distortion = np.pad(distortion, (0, 4))[:4]
    whole, roi = np.array([info.width or size[0], info.height or size[1]], float), info.roi
    if roi.width and roi.height and size != tuple(whole):
        matrix[:2, 2] -= roi.x_offset, roi.y_offset
        whole = np.array([roi.width, roi.height], float)
    binned = whole / [max(info.binning_x, 1), max(info.binning_y, 1)]
    if all(abs(size[0] / size[1] * height / width - 1) > 0.02 for width, height in (binned, whole)):
        raise ValueError(f"its camera_info is for {binned[0]:.0f}x{binned[1]:.0f}, another shape")
    scale = size / whole
    matrix[:2] *= scale[:, None]
    matrix[:2, 2] += (scale - 1) / 2
    return Lens(*size, tuple(matrix.ravel().tolist()), model, tuple(distortion.tolist())).checked()


def _field(info: Any, name: str) -> np.ndarray:
    """ROS 1 spells the matrices in capitals."""
    return np.array(getattr(info, name if hasattr(info, name) else name.upper()), float)
