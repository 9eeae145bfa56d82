"""Whatever is written comes back, and any other input gives a result or a CitynavError."""

import csv
import io
import math
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import plyvel
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

from citynav.city.cameras.pictures import WHOLE, decode_band
from citynav.city.places import read_landmarks
from citynav.errors import CitynavError
from citynav.importers.bags.messages import frame_rgb
from citynav.importers.leveldb import Pano, StreetLearnGraph, open_leveldb
from citynav.importers.nodes_links import read_graph
from citynav.importers.osm.buildings import _rgb, height_m
from citynav.importers.photos.tags import read_tags

LATITUDES, LONGITUDES = st.floats(-90, 90), st.floats(-180, 180)
ODD_NUMBERS = st.sampled_from(["0", "-1", "2", "64", "1e308", "1e-320", "nan", "inf", "1/0", "٣"])


def joined(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=12).map("".join)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parsed")


@contextmanager
def or_refused_in_one_line():
    try:
        yield
    except CitynavError as error:
        assert len(str(error).splitlines()) == 1


@given(
    st.dictionaries(
        joined(*"aZ09_-é").filter(bool),
        st.tuples(st.floats(0, 359), LATITUDES, LONGITUDES),
        min_size=2,
        max_size=5,
    ),
    st.sampled_from(",;\t| "),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_graph_comes_back(folder, nodes, separator, quoting):
    ids = list(nodes)
    tables = {
        "nodes.txt": [(name, *values) for name, values in nodes.items()],
        "links.txt": [(ids[0], 0, name) for name in ids[1:]],
    }
    for name, rows in tables.items():
        with (folder / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=separator, quoting=quoting).writerows(rows)
    graph = read_graph(folder)
    columns = graph.ids, graph.heading_deg, graph.lat_deg, graph.lng_deg
    assert list(zip(*columns, strict=True)) == tables["nodes.txt"]
    assert graph.edges.tolist() == [[0, row] for row in range(1, len(ids))]


CELLS = joined(*'ab1,,;\t "\n\n\r\0\x0c.-e', "1e999", "a,0,1,2\n", "b,0,1,3\n", "a,0,b\n", "lat")


@given(CELLS, CELLS)
@example("a,0,1,2\n", "a\x0cb,0,a\n")
@example("a\0,0,1,2\na,0,1,3\n", "a,0,a\0\n")
def test_any_tables(folder, nodes, links):
    (folder / "nodes.txt").write_text(nodes)
    (folder / "links.txt").write_text(links)
    with or_refused_in_one_line():
        graph = read_graph(folder)
        assert np.isfinite(graph.xy_m).all() and len(set(graph.ids)) == len(graph)


@given(st.binary(max_size=20) | CELLS.map(str.encode))
def test_any_table_of_places(folder, data):
    (folder / "places.csv").write_bytes(data)
    with or_refused_in_one_line():
        assert (np.abs(read_landmarks(folder / "places.csv")) <= [90, 180]).all()


def photo(path, gps, xmp, taken=""):
    exif = Image.Exif()
    exif.get_ifd(IFD.GPSInfo).update(gps)
    exif.get_ifd(IFD.Exif).update({Base.DateTimeOriginal: taken, Base.SubsecTimeOriginal: taken})
    packet = "<x " + " ".join(f'{name}="{value}"' for name, value in xmp.items()) + "/>"
    Image.new("RGB", (64, 32)).save(path, exif=exif, xmp=packet.encode())
    return path


@given(st.floats(0.01, 90), st.floats(0.01, 180), st.sampled_from(["NE", "NW", "SE", "SW"]))
def test_a_place_comes_back_from_exif_and_from_xmp(folder, lat_deg, lng_deg, sides):
    lat, lng = (divmod(round(each * 60, 5), 60) for each in (lat_deg, lng_deg))
    gps = {GPS.GPSLatitude: (*lat, 0), GPS.GPSLongitude: (*lng, 0)}
    gps |= {GPS.GPSLatitudeRef: sides[0], GPS.GPSLongitudeRef: sides[1]}
    xmp = {
        "GPSLatitude": f"{lat[0]:.0f},{lat[1]:f}{sides[0]}",
        "GPSLongitude": f"{lng[0]:.0f},{lng[1]:f}{sides[1]}",
    }
    expected = [-lat_deg if "S" in sides else lat_deg, -lng_deg if "W" in sides else lng_deg]
    for told in [(gps, {}), ({}, xmp)]:
        tags = read_tags(photo(folder / "a.jpg", *told))
        assert [tags.lat_deg, tags.lng_deg] == pytest.approx(expected, abs=1e-6)


SIZES = {"CroppedAreaImageWidth": 64, "CroppedAreaImageHeight": 32, "CroppedAreaLeft": 0}
SIZES |= {"CroppedAreaTop": 0, "FullPanoWidth": 64, "FullPanoHeight": 32}
XMP = {f"{name}Pixels": size for name, size in SIZES.items()}
XMP |= {"GPSLatitude": 1, "GPSLongitude": 2, "PoseHeadingDegrees": 3}


@given(st.dictionaries(st.sampled_from(list(XMP)), ODD_NUMBERS), joined(*"019: ", "2024:", "12:"))
@example({name: "1e-320" for name in XMP if "Width" in name or "Height" in name}, "")
@example({"CroppedAreaLeftPixels": "1e308"}, "")
@example({"CroppedAreaTopPixels": "1e308"}, "")
@example({name: "inf" for name in XMP if "Width" in name or "Height" in name}, "")
def test_any_photo_tags(folder, xmp, taken):
    path = photo(folder / "a.jpg", {}, XMP | xmp, taken)
    with or_refused_in_one_line():
        tags = read_tags(path)
        assert tags.why_no_place or (abs(tags.lat_deg) <= 90 and abs(tags.lng_deg) <= 180)
        assert math.isfinite(tags.time_s) and (np.abs(tags.cover or WHOLE) <= 1).all()
        assert decode_band(path, tags.cover or WHOLE).shape == (96, 512, 3)


@given(st.integers(1, 99_999), st.sampled_from(".,"), st.sampled_from(["", "m", " m", " ft", "'"]))
def test_a_height_comes_back(hundredths, point, unit):
    text = f"{hundredths // 100}{point}{hundredths % 100:02}{unit}"
    unit_m = 0.3048 if unit in (" ft", "'") else 1
    assert height_m({"height": text}) == pytest.approx(hundredths / 100 * unit_m)


TAG_VALUES = joined(*"09.,-'# %)f²٣", "9" * 400, "ft", "rgb(", "hsl(", "red")


@given(TAG_VALUES, TAG_VALUES)
@example("rgb(999,0,0)", "")
@example(f"hsl({'9' * 400},{'9' * 400}%,1%)", "")
@example("hsl(0,900%,50%)", "")
def test_any_building_tags(value, levels):
    height = height_m({"height": value, "building:levels": levels, "roof:levels": value})
    assert height is None or 0 < height <= 1000
    assert all(0 <= each <= 1 for each in _rgb({"building:colour": value}) or [])


@given(st.integers(2, 6), st.integers(2, 6), st.integers(0, 3))
def test_a_frame_comes_back(width, height, padding):
    rgb = np.arange(height * width * 3, dtype=np.uint8).reshape(height, width, 3)
    rows = np.pad(rgb[..., ::-1].reshape(height, -1), [(0, 0), (0, padding)])
    raw = {"width": width, "height": height, "step": rows.shape[1], "data": rows.tobytes()}
    np.testing.assert_array_equal(frame_rgb(SimpleNamespace(encoding="bgr8", **raw)), rgb)
    Image.fromarray(rgb).save(file := io.BytesIO(), "PNG")
    packed = SimpleNamespace(format="png", data=file.getvalue())
    np.testing.assert_array_equal(frame_rgb(packed), rgb)


@st.composite
def frames(draw):
    if draw(st.booleans()):
        form = draw(st.sampled_from(["JPEG", "PNG", "TIFF"]))
        Image.new("RGB", (8, 4)).save(file := io.BytesIO(), form)
        data = bytearray(file.getvalue())
        data[draw(st.integers(0, len(data) - 1))] = draw(st.integers(0, 255))
        return SimpleNamespace(format=form, data=bytes(data))
    encoding = draw(st.sampled_from(["rgb8", "MONO8", "yuyv", "bayer_grbg8", "16UC1", ""]))
    width, height, step = (draw(st.integers(0, most)) for most in (8, 4, 32))
    data = bytes(height * step + draw(st.sampled_from([0, 0, 1])))
    return SimpleNamespace(encoding=encoding, width=width, height=height, step=step, data=data)


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(frames())
def test_any_frame(frame):
    with or_refused_in_one_line():
        pixels = frame_rgb(frame)
        assert pixels.dtype == np.uint8 and pixels.shape[2] == 3


@given(joined(*"a-_é"), LATITUDES, st.floats(allow_nan=False), st.binary(max_size=5))
def test_a_pano_comes_back(name, lat_deg, heading_deg, picture):
    told = Pano(id=name, coords={"lat": lat_deg}, heading_deg=heading_deg, compressed_image=picture)
    pano = Pano.FromString(told.SerializeToString())
    found = pano.id, pano.coords.lat, pano.heading_deg, pano.compressed_image
    assert found == (name, lat_deg, heading_deg, picture)


@settings(max_examples=15)
@given(st.integers(0, 99), st.integers(0, 255), st.floats())
@example(0, 0x1A, math.nan)
def test_any_leveldb_records(tmp_path_factory, at, byte, altitude_m):
    pano = Pano(id="a", coords={"lat": 1, "lng": 2}, alt=altitude_m, compressed_image=b"x")
    graph = StreetLearnGraph(pano=[pano], connection=[{"id": "a", "neighbor": ["a"]}])
    data = bytearray(graph.SerializeToString())
    data[at % len(data)] = byte
    with plyvel.DB(str(path := tmp_path_factory.mktemp("db")), create_if_missing=True) as db:
        db.put(b"panos_connectivity", bytes(data))
        db.put(b"a", pano.SerializeToString())
    with or_refused_in_one_line(), open_leveldb(path) as source:
        assert source.graph.ids.tolist() == ["a"] and np.isfinite(source.graph.xy_m).all()
