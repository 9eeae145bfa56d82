"""Against a server on 127.0.0.1 that searches as Panoramax's does: by a limit, with no pages."""

import io
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
from PIL import Image

from citynav.city.cameras.pictures import PictureError
from citynav.city.view_sizes import Band
from citynav.errors import CitynavError
from citynav.importers import panoramax
from citynav.importers.importing import import_city
from citynav.importers.kinds import PANORAMAX, PHOTOS, kind_of
from citynav.importers.source import Reading

BOX, BAND = (47.999, 1.999, 48.003, 2.001), Band(128, 24)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        server.asked.append(url.path)
        fault = server.faults.pop(0) if server.faults else 200
        body = self.found(dict(parse_qsl(url.query))) if url.path == "/api/search" else server.jpeg
        self.send_response(200 if fault == "cut" else fault)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After", server.retry_after)
        self.end_headers()
        self.wfile.write(body[:50] if fault == "cut" else body)

    def found(self, query):
        west, south, east, north = map(float, query["bbox"].split(","))
        places = ((each, *each["geometry"]["coordinates"]) for each in self.server.items[::-1])
        items = [each for each, lng, lat in places if west <= lng <= east and south <= lat <= north]
        start, limit, links = int(query.get("start", 0)), int(query["limit"]), []
        if self.server.has_pages and start + limit < len(items):
            href = f"search?bbox={query['bbox']}&limit={limit}&start={start + limit}"
            links = [{"rel": "next", "href": href}]
        return json.dumps({"features": items[start : start + limit], "links": links}).encode()

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/api"
        server.asked, server.faults, server.has_pages, server.retry_after = [], [], False, "0"
        server.items = [item(server, n) for n in range(12)]
        rgb, file = np.full((128, 256, 3), 60, np.uint8), io.BytesIO()
        rgb[:64] = 200
        Image.fromarray(rgb).save(file, "JPEG")
        server.jpeg = file.getvalue()
        monkeypatch.setattr(panoramax, "DEFAULT_SERVER", server.url)
        monkeypatch.setattr(panoramax, "BACKOFF_S", 0.0)
        monkeypatch.setenv("CITYNAV_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.shutdown()


def item(server, n, **properties):
    return {
        "id": f"../{n}",
        "collection": "street",
        "geometry": {"coordinates": [2.0, 48.0 + 9e-5 * n]},
        "providers": [{"name": "Ada", "roles": ["producer"]}, {"name": "OVH", "roles": ["host"]}],
        "assets": {size: {"href": f"{server.url}/{n}/{size}"} for size in ("hd", "sd", "thumb")},
        "properties": {
            "datetime": f"2026-05-01T12:00:{n // 2:02}Z",
            "geovisio:rank_in_collection": n + 1,
            "license": "CC-BY-SA-4.0",
            "view:azimuth": 3,
            "quality:horizontal_accuracy": 4.0,
            "pers:interior_orientation": {"field_of_view": 360},
        }
        | properties,
    }


@contextmanager
def opened(server, /, **how):
    how = Reading(**{"bbox": BOX, "server": server.url} | how)
    with panoramax.open_panoramax([Path("panoramax")], how) as [recording]:
        yield recording


def patch(recording, n, band=BAND):
    [(_, decode)] = recording.decoders([f"../{n}"])
    return decode(band)


@pytest.mark.parametrize("has_pages", [False, True])
def test_every_picture_is_listed_once_and_in_order(server, monkeypatch, has_pages):
    monkeypatch.setattr(panoramax, "PAGE_ITEMS", 5)
    server.has_pages = has_pages
    with opened(server) as recording:
        assert [shot.name for shot in recording.shots] == [f"../{n}" for n in range(12)]
    shot = recording.shots[0]
    assert (shot.track, shot.heading_deg, shot.error_m) == ("street", 3, 4)
    assert shot.credit == "Ada, CC-BY-SA-4.0, via Panoramax"
    assert set(server.asked) == {"/api/search"}
    assert (len(server.asked) == 3) == has_pages


def test_a_city_is_made_and_a_second_import_downloads_nothing(server, tmp_path):
    assert len(import_city("panoramax", "one", bbox=BOX, server=server.url).graph) == 12
    assert sorted(server.asked[1:]) == sorted(f"/api/{n}/sd" for n in range(12))
    assert len(list((tmp_path / "cache" / "panoramax").iterdir())) == 12
    server.asked.clear()
    import_city("panoramax", "two", bbox=BOX, server=server.url)
    assert server.asked == ["/api/search"]


def test_a_flat_picture_comes_in_the_smallest_size_that_suffices(server):
    camera = {"field_of_view": 90, "sensor_array_dimensions": [4000, 2000]}
    flat = {"pers:interior_orientation": camera, "exif": {"Exif.Image.Orientation": "1"}}
    server.items = [item(server, 0, **flat), item(server, 1, **flat, **{"pers:pitch": 10})]
    with opened(server) as recording:
        assert recording.shots[0].span_deg == pytest.approx(90)
        level, raised = patch(recording, 0), patch(recording, 1)
        patch(recording, 0, Band(1344, 24))
    assert server.asked[1:] == ["/api/0/thumb", "/api/1/thumb", "/api/0/sd"]
    assert level.seen[12].sum() == pytest.approx(32, abs=1)
    assert raised.rgb[10, 64, 0] < 100 < level.rgb[10, 64, 0]


def test_a_cropped_sphere_covers_only_its_part(server):
    camera = {"sensor_array_dimensions": [4000, 2000], "visible_area": [1000, 500, 1000, 500]}
    server.items[0]["properties"]["pers:interior_orientation"] |= camera
    with opened(server) as recording:
        assert np.flatnonzero(patch(recording, 0).seen[12]).tolist() == list(range(32, 96))


BEND, STRAIGHT = [10, 10, 40, 70, 100], [10] * 5


@pytest.mark.parametrize(
    ("azimuths", "yaws", "is_tagged", "headings", "mount_deg"),
    [
        (BEND, [0] * 5, True, BEND, 0),
        (BEND, [180] * 5, True, [190, 190, 220, 250, 280], 180),
        (BEND, [100, 103, 128, 161, 190], False, [100, 103, 128, 161, 190], 0),
        (STRAIGHT, [90] * 5, False, [100] * 5, 90),
        (STRAIGHT, [90] * 5, True, [90] * 5, 0),
        (STRAIGHT, [11] * 5, False, [11] * 5, 0),
        ([None] * 5, BEND, False, BEND, 0),
        ([None] * 5, [270] * 5, False, [np.nan] * 5, 270),
    ],
    ids=range(8),
)
def test_yaw_is_a_heading_or_an_angle_to_the_azimuth(
    server, azimuths, yaws, is_tagged, headings, mount_deg
):
    server.items = []
    for n, (azimuth, yaw) in enumerate(zip(azimuths, yaws, strict=True)):
        exif = {"Xmp.GPano.PoseHeadingDegrees": str(yaw if is_tagged else 0)}
        server.items.append(
            item(server, n, exif=exif, **{"view:azimuth": azimuth, "pers:yaw": yaw})
        )
    with opened(server) as recording:
        found = [shot.heading_deg for shot in recording.shots]
    assert found == pytest.approx(headings, nan_ok=True)
    assert {shot.mount_deg for shot in recording.shots} == {mount_deg}


def test_a_flat_picture_is_not_taken_for_a_sphere_by_its_shape(server):
    camera = {"pers:interior_orientation": {"sensor_array_dimensions": [4000, 2000]}}
    server.items = [item(server, n, **camera) for n in range(2)]
    with opened(server) as recording:
        assert patch(recording, 0).seen.all()
    Image.linear_gradient("L").rotate(90).resize((256, 128)).save(file := io.BytesIO(), "JPEG")
    server.jpeg = file.getvalue()
    server.items = [item(server, 2, **camera), item(server, 3, **camera), item(server, 4)]
    with opened(server) as recording:
        assert recording.skipped == {
            "flat, with no field of view: give --field-of-view": ["../2", "../3"]
        }
        assert [shot.name for shot in recording.shots] == ["../4"]


def test_items_that_cannot_serve_are_named(server, tmp_path):
    server.items[0]["assets"] = {"sd": {"href": (tmp_path / "a.jpg").as_uri()}}
    server.items[1]["properties"]["pers:interior_orientation"] = {}
    server.items[2]["properties"]["datetime"] = None
    with opened(server) as recording:
        assert recording.skipped == {
            "no http or https link to a picture": ["../0"],
            "flat, with no field of view: give --field-of-view": ["../1"],
            "malformed items": ["../2"],
        }
    with opened(server, field_of_view=70) as recording:
        assert recording.shots[0].span_deg == pytest.approx(70)


def test_a_busy_server_is_asked_again_when_it_says(server, monkeypatch):
    waits_s = []
    monkeypatch.setattr("time.sleep", waits_s.append)
    server.faults, server.retry_after = [429, 503, "cut", 200, 502, "cut"], "7"
    with opened(server) as recording:
        assert patch(recording, 0).seen.all()
    assert [wait_s for wait_s in waits_s if wait_s] == [7, 7, 7]


def test_an_import_stops_when_the_server_does_and_then_resumes(server):
    with opened(server) as recording:
        patch(recording, 0)
        server.faults = [503] * 100
        for n in range(1, 5):
            with pytest.raises(PictureError, match="HTTP status 503"):
                patch(recording, n)
        with pytest.raises(CitynavError, match="the same command resumes"):
            patch(recording, 5)
    server.faults, server.asked = [], []
    with opened(server) as recording:
        assert all(patch(recording, n).seen.all() for n in (0, 1))
    assert server.asked == ["/api/search", "/api/1/sd"]


def test_a_bad_download_is_not_kept_and_a_missing_size_gives_way(server, tmp_path, monkeypatch):
    with opened(server) as recording:
        server.faults = [404]
        patch(recording, 0)
        assert server.asked[1:] == ["/api/0/sd", "/api/0/hd"]
        server.jpeg = b"<html>" * 100
        with pytest.raises(PictureError, match="known format"):
            patch(recording, 1)
        monkeypatch.setattr(panoramax, "MAX_REPLY_BYTES", 100)
        with pytest.raises(PictureError, match="larger than"):
            patch(recording, 2)
    assert len(list((tmp_path / "cache" / "panoramax").iterdir())) == 1


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"bbox": None}, "needs --bbox"),
        ({"bbox": (48, 2, 49, 3)}, "at most 20 km"),
        ({"bbox": (2, 48, 2.001, 48.001)}, "no usable picture"),
        ({"server": "panoramax"}, "must begin with http"),
        ({}, "more than the 10 pictures"),
    ],
)
def test_refusals(server, monkeypatch, how, message):
    monkeypatch.setattr(panoramax, "MAX_ITEMS", 10)
    with pytest.raises(CitynavError, match=message), opened(server, **how):
        pass


def test_a_web_site_is_told_from_its_api(server):
    with pytest.raises(CitynavError, match="usually ends in /api"):
        import_city("panoramax", "city", bbox=BOX, server=server.url.removesuffix("/api"))


def test_a_folder_of_that_name_is_read_unless_a_box_is_given(server):
    Path("panoramax").mkdir()
    Path("panoramax/a.jpg").write_bytes(server.jpeg)
    assert kind_of(Path("panoramax")) is PHOTOS
    assert kind_of(Path("panoramax"), has_bbox=True) is PANORAMAX


def test_a_real_reply(server, real_data):
    [real] = json.loads((real_data / "panoramax" / "search.json").read_text())["features"]
    server.items = [real | {"assets": item(server, 0)["assets"], "links": []}]
    with opened(server, bbox=(48.5, 7.73, 48.51, 7.74)) as recording:
        [shot] = recording.shots
        [(_, decode)] = recording.decoders([shot.name])
        assert decode(BAND).seen.all()
    assert (shot.lat_deg, shot.lng_deg, shot.heading_deg) == (48.50179, 7.731916, 3)
    assert shot.credit == "Eurométropole de Strasbourg, etalab-2.0, via Panoramax"
