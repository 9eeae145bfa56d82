import itertools
import json

import cv2
import numpy as np
import pytest

from citynav.city.geodesy import bearing_deg_from_yaw
from citynav.robot.body import Body, BodySettings
from citynav.robot.odometry import Pose
from citynav.robot.routes import Router


def record(folder, city, told_graph, off_m=0.0):
    """150 m of a street on an overcast day, with positions as if in `told_graph`."""
    folder.mkdir()
    graph, rows = city.graph, ["file,lat,lng,heading_deg"]
    route = Router(city).route(graph.xy_m[0], graph.distances_m(graph.xy_m[0]).argmax())
    places_m, body = route.ahead(np.arange(0, 153, 3)), Body(city, BodySettings(day=2), (0, 0), 0)
    for index, (east_m, north_m) in enumerate(np.diff(places_m, axis=0)):
        body.pose = Pose.at(places_m[index], np.arctan2(north_m, east_m))
        cv2.imwrite(str(folder / f"{index:03}.png"), body.picture()[..., ::-1])
        lat_deg, lng_deg = told_graph.frame.to_lat_lng(places_m[index] + off_m)
        rows.append(f"{index:03}.png,{lat_deg},{lng_deg},{bearing_deg_from_yaw(body.pose.yaw_rad)}")
    (folder / "poses.csv").write_text("\n".join(rows))


@pytest.mark.parametrize("share", ["within_tolerance", "sure_and_wrong", "lost"])
def test_each_frame_is_known_wrong_or_lost(
    command, mapped_run, town, village, tmp_path, monkeypatch, share
):
    monkeypatch.setattr("tqdm.std.time", itertools.count().__next__)
    city, off_m = village if share == "lost" else town, 20 * (share == "sure_and_wrong")
    record(tmp_path / "walk", city, town.graph, off_m)
    status, output, errors = command(
        f"check {mapped_run} walk --field-of-view 80 --json --map m.png"
    )
    found = json.loads(output)
    assert status == 0 and found["frames"] == 50 and found[share] >= 0.9
    assert found["within_tolerance"] + found["lost"] + found["sure_and_wrong"] == pytest.approx(1)
    assert "\nreplaying: " in errors
    assert cv2.imread(str(tmp_path / "m.png")).std() > 0


def test_what_cannot_be_checked_is_named(command, mapped_run, board_run, tmp_path):
    (tmp_path / "walk").mkdir(), (tmp_path / "walk" / "a.png").touch(), (tmp_path / "a.osm").touch()
    for line, cause in [
        (f"{board_run} walk", "learned GridWorld"),
        (f"{mapped_run} a.osm", "not a recording"),
        (f"{mapped_run} gone", "no such file"),
        (f"{mapped_run} walk --map m.txt", "must end in .png"),
    ]:
        status, _, errors = command(f"check {line}")
        assert status == 1 and cause in errors
