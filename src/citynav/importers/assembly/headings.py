"""Checking recorded headings against the travel and against the neighbours' pictures."""

import logging
from collections import Counter
from collections.abc import Mapping

import numpy as np

from citynav.importers.assembly.appearance import Thumbnail
from citynav.importers.assembly.compass import LEAST_SHOTS, Compass
from citynav.importers.assembly.stops import Stops
from citynav.importers.assembly.walks import runs
from citynav.importers.source import Reading


def checked_headings(
    stops: Stops,
    main: np.ndarray,
    turned: np.ndarray,
    thumbnails: Mapping[int, Thumbnail],
    how: Reading,
) -> np.ndarray:
    """The bearing of each shot's middle, `[N]`, of which those rows are checked or filled in."""
    shots, travel_deg = stops.shots, np.full(len(stops.shots), np.nan)
    heading_deg, corrected = shots.heading_deg.copy(), Counter[str]()
    travel_deg[main] = stops.travel_deg(main) + shots.mount_deg[main]
    by_camera, doubts = main[np.argsort(shots.camera[main], kind="stable")], []
    for rows in runs(by_camera, shots.camera[by_camera]) if how.heading == "auto" else []:
        rows = rows[~np.isnan(heading_deg[rows]) & (shots.error_m[rows] != 0)]  # 0 on a taught path
        if (travels := ~np.isnan(travel_deg[rows])).sum() > len(rows) / 2:
            rows = rows[travels]
        if len(rows) >= LEAST_SHOTS:
            others = turned[shots.camera[turned] == shots.camera[rows[0]]]
            camera = Compass(stops, rows, travel_deg[rows], thumbnails, corrected)
            offset_deg = camera.check(len(others) > len(rows) / 2, bool(how.heading_offset))
            heading_deg[rows] = camera.heading_deg
            heading_deg[others] += offset_deg
            doubts += [camera.doubt] if camera.doubt else []
    warn = logging.getLogger(__name__).warning
    if corrected := +corrected:
        causes = ", ".join(f"{count:,} {cause}" for cause, count in corrected.items())
        warn(
            f"corrected headings that disagree with the travel or the pictures ({causes});"
            " --heading recorded keeps them"
        )
    if doubts:
        warn(
            doubts[0] + (f" ({len(doubts) - 1:,} more cameras are in doubt)" if doubts[1:] else "")
        )
    heading_deg = np.nan_to_num(np.where(np.isnan(heading_deg), travel_deg, heading_deg))
    return (heading_deg % 360 + how.heading_offset) % 360
