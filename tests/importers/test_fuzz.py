"""Sound files, damaged at random, give a result or one short line.

CITYNAV_FUZZ_EXAMPLES is the number of damaged files for each reader.
"""

import gzip
import io
import json
import os
import random
import re
import sqlite3
import struct
from contextlib import ExitStack, closing
from fractions import Fraction

import av
import numpy as np
import osmium
import pytest
import yaml
import zstandard
from mcap.writer import CompressionType, Writer
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base
from rosbags import rosbag1

from citynav.city.places import read_landmarks
from citynav.envs.streetlearn.routes import read_routes
from citynav.errors import MAX_MESSAGE_CHARACTERS, CitynavError
from citynav.importers.bags.drives import open_drives
from citynav.importers.nodes_links import read_graph
from citynav.importers.osm.buildings import read_buildings
from citynav.importers.osm.streets import read_streets
from citynav.importers.panoramax import Box, photo_of, search
from citynav.importers.photos.poses import read_poses
from citynav.importers.photos.tags import read_tags
from citynav.importers.source import Reading, Skipped
from citynav.importers.video.clip import read_clip
from citynav.importers.video.telemetry import read_settings, telemetry_of
from citynav.importers.video.track import read_gpx
from citynav.learning.config import RunConfig, config_layer
from citynav.settings import validate

EXAMPLES = int(os.environ.get("CITYNAV_FUZZ_EXAMPLES", 60))
WORDS = [
    *b"0 -1 2 90 181 360 1e308 1e-320 nan inf NaN Infinity 1e999 1/0 null true [] {} [[]]".split(),
    *(b"", b"9" * 20, b"9" * 400, b"x" * 2000, b"[1,2]", b'{"a":1}', b'"a"', b'""', b'"\\ud800"'),
    *(b"0001-01-01T00:00:00+23:59", b"9999-12-31T23:59:59-23:59", b'"\\u0000"', b'"~x"'),
    *(b"&a [*a]", b"!!set {a}", b"!!binary YQ==", b"{1: 2}", b"2026-01-01", b".inf", "٣".encode()),
]
MARKS = [bytes([each]) for each in b"\0\n\r\t\x0c\x1b\xff \"',;#<>&:-"] + ["\u2028".encode()]
TOKEN = re.compile(rb'"[^"\n]*"(?=\s*[,}\]])|[\w.+-]+(?::[\w.+-]+)*')
pytestmark = pytest.mark.filterwarnings("ignore")


def damaged(data, rng):
    is_text, data = data.isascii() and b"\0" not in data, bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, way = rng.randrange(len(data) + 1), rng.random()
        if way < 0.7 and is_text and (tokens := list(TOKEN.finditer(bytes(data)))):
            data[slice(*rng.choice(tokens).span())] = rng.choice([*WORDS, rng.choice(tokens)[0]])
        elif way < 0.4:
            data[at : at + 1] = rng.randbytes(1)
        elif way < 0.8:
            size, order = rng.choice([1, 2, 4, 8]), rng.choice(["big", "little"])
            number = rng.choice([0, 1, 8, 256**size // 2 - 1, 256**size // 2, 256**size - 1])
            data[at : at + size] = number.to_bytes(size, order)
        elif way < 0.88:
            data[at:at] = rng.choice(MARKS)
        elif way < 0.93:
            data[at:at] = data[at : at + rng.randrange(80)] * rng.choice([1, 50])
        else:
            del data[at : at + rng.choice([1, 8, 80, len(data)])]
    return bytes(data)


def damaged_json(data, rng):
    """Also with a whole list or object replaced, as no change of a few bytes does."""
    if rng.random() < 0.5:
        return damaged(data, rng)
    places = [([whole := json.loads(data)], 0)]
    for holder, key in places:
        if isinstance(inner := holder[key], dict | list):
            places += [
                (inner, k) for k in (inner if isinstance(inner, dict) else range(len(inner)))
            ]
    holder, key = rng.choice(places[1:])
    holder[key] = rng.choice([None, 0, -1, 1e308, 10**400, "", "a", [], [0, 0], [[]], {}, {"a": 1}])
    return json.dumps(whole).encode()


NODES = b"id,heading,lat,lng\na,10,40.5,-73.5\nb,-20,40.5001,-73.5\n# gone\nc,30,40.5002,-73.5\n"
LINKS = b"a,0,b\nb,180,a\nc,180,b\n"
PLACES = b'Monday\nname;lat;lng;floor\n"Bus; Yard";51,5012;-0,1204;1\nDoor;51,5033;-0,1187;2\n'
POSES = b"""file,lat,lng,heading,pitch,roll,fov,error_m,time,camera
a.jpg,48.1,2.1,10,1,2,70,3,2026-05-01T12:00:00Z,left
b.jpg,48.2,2.2,20,,,,,1777636801.5,left
c,48.3,2.3,30,0,0,360,1,12:00:02,
"""
ROUTES = b'0\t0\t0\t0\t90\t10\tp0\tGo east\n0\t1\t0\t0\t90\t0\tp3\t"Stop" here\n'
GPX = b"""<?xml version="1.0" encoding="UTF-8"?>
<gpx version="1.1" xmlns="http://www.topografix.com/GPX/1/1"><trk><trkseg>
<trkpt lat="48.0" lon="2.0"><ele>3</ele><time>2026-05-01T12:00:00Z</time><fix>3d</fix></trkpt>
<trkpt lat="48.0001" lon="2.0"><time>2026-05-01T14:00:01+02:00</time></trkpt></trkseg></trk><trk>
<trkseg><trkpt lat="48.0002" lon="2.0"><time>2026-05-01T12:00:02.5</time></trkpt></trkseg></trk>
</gpx>"""
OSM = b"""<osm version="0.6"><node id="1" lat="0" lon="0" version="1"/>
<node id="2" lat="0" lon="0.0003"/><node id="3" lat="0.0003" lon="0.0003"/>
<way id="1"><nd ref="1"/><nd ref="2"/><tag k="highway" v="road"/><tag k="name" v="A"/></way>
<way id="2"><nd ref="1"/><nd ref="2"/><nd ref="3"/><nd ref="1"/><tag k="building" v="yes"/>
<tag k="height" v="9"/></way><relation id="1"><member type="way" ref="2" role="outer"/>
<tag k="type" v="multipolygon"/><tag k="building" v="yes"/></relation></osm>"""
CORNERS = [{"lat": 0, "lon": 0}, {"lat": 0, "lon": 3e-4}, {"lat": 3e-4, "lon": 0}]
OVERPASS = {
    "remark": "",
    "elements": [
        {"type": "node", "id": 1, "lat": 0, "lon": 0},
        {"type": "way", "id": 1, "nodes": [1, 2], "geometry": CORNERS[:2]}
        | {"tags": {"highway": "road", "name": "A", "tunnel": "no", "access": "yes"}},
        {"type": "relation", "id": 1, "tags": {"type": "multipolygon", "building": "yes"}}
        | {"members": [{"type": "way", "ref": 2, "geometry": CORNERS + CORNERS[:1]}]},
    ],
}
CAMERA = {"field_of_view": 360, "sensor_array_dimensions": [64, 32], "visible_area": [0, 4, 0, 4]}
ITEMS = [
    {
        "id": name,
        "collection": "walk",
        "geometry": {"coordinates": [2.0, 48.0]},
        "properties": {"datetime": "2026-05-01T12:00:00Z", "view:azimuth": 9, "pers:pitch": 1}
        | {"pers:interior_orientation": camera, "exif": {"Exif.Image.Orientation": "1"}},
        "assets": {"sd": {"href": "https://pictures.invalid/a.jpg"}},
        "providers": [{"name": "A", "roles": ["producer"]}],
        "links": [{"rel": "license", "href": "https://licence.invalid"}],
    }
    for name, camera in [("a", CAMERA), ("b", CAMERA | {"field_of_view": 70})]
]
XMP = b"""<x ProjectionType="equirectangular" CroppedAreaImageWidthPixels="64"
CroppedAreaImageHeightPixels="32" CroppedAreaLeftPixels="0" CroppedAreaTopPixels="0"
FullPanoWidthPixels="64" PoseHeadingDegrees="3" PosePitchDegrees="1" GimbalRollDegree="2"
GPSLongitude="2,3.5E" DateTimeOriginal="2026-05-01T12:00:00"><GPSLatitude>48.5</GPSLatitude></x>"""
CONFIG = b"""preset: default
minutes: 1
cities: [a]
hold_out: [2]
world: &world {agents: 4, episode_steps: 100}
task: {landmarks: [[1, 2], [3, 4]], kind: courier, goal_radius_m: 20}
network: {encoder: paper}
learner: {<<: {discount: 0.9}, extra_loss: null}
"""
BOARD = b"preset: gridworld\nsteps: 9\ngridworld: {width: 5, height: 4, obstacles: [{x: 1, y: 2}]}"


def field(key, letter, data):
    return struct.pack(">4scBH", key, letter, 1, len(data)) + data + bytes(-len(data) % 4)


def gpmf(*fields):
    return field(b"DEVC", b"\0", field(b"STRM", b"\0", b"".join(field(*each) for each in fields)))


GPS5 = gpmf(
    (b"GPSF", b"L", struct.pack(">I", 3)),
    (b"GPSU", b"U", b"260501120000.000"),
    (b"SCAL", b"l", struct.pack(">5i", 10, 10, 1, 1, 1)),
    (b"GPS5", b"l", struct.pack(">10i", 480, 20, 0, 0, 0, 481, 20, 0, 0, 0)),
)
GPS9 = gpmf(
    (b"TYPE", b"c", b"lllllllSS"),
    (b"SCAL", b"l", struct.pack(">9i", 10, 10, 1, 1, 1, 1, 1, 1, 1)),
    (
        b"GPS9",
        b"?",
        b"".join(struct.pack(">7i2H", 480 + n, 20, 0, 0, 0, 9, n, 1, 3) for n in (0, 1)),
    ),
)


def boxes(_):
    data = field(b"DEVC", b"\0", field(b"VFOV", b"c", b"L"))
    for name in (b"GPMF", b"udta", b"moov"):
        data = struct.pack(">I4sI4s", 8, b"free", 8 + len(data), name) + data
    return data


def mp4(_):
    with av.open(file := io.BytesIO(), "w", "mp4") as video:
        video.metadata["creation_time"] = "2026-05-01T12:00:00Z"
        stream = video.add_stream("mpeg4", 10)
        stream.width, stream.height = 32, 16
        for tenth in range(4):
            frame = av.VideoFrame.from_ndarray(np.zeros((16, 32, 3), np.uint8))
            frame.pts, frame.time_base = tenth, Fraction(1, 10)
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return file.getvalue()


def pbf(folder):
    (folder / "seed.osm").write_bytes(OSM)
    plain = osmium.io.File(str(folder / "seed.pbf"), "pbf,pbf_compression=none")
    with osmium.SimpleWriter(plain) as writer:
        for each in osmium.FileProcessor(folder / "seed.osm"):
            writer.add(each)
    return (folder / "seed.pbf").read_bytes()


def exif(_):
    tags, triple = Image.Exif(), (12.0, 1.0, 2.5)
    tags.update({Base.Orientation: 1, Base.Model: "A", Base.Artist: "B"})
    tags.get_ifd(IFD.GPSInfo).update(
        {GPS.GPSLatitude: triple, GPS.GPSLongitude: triple, GPS.GPSTimeStamp: triple}
        | {GPS.GPSLatitudeRef: "N", GPS.GPSLongitudeRef: "W", GPS.GPSDateStamp: "2026:05:01"}
        | {GPS.GPSImgDirection: 9.0, GPS.GPSSpeed: 1.0, GPS.GPSTrack: 9.0}
    )
    tags.get_ifd(IFD.Exif).update(
        {Base.DateTimeOriginal: "2026:05:01 12:00:00", Base.SubsecTimeOriginal: "5"}
        | {Base.FocalLength: 4.0, Base.FocalPlaneXResolution: 300.0, Base.DigitalZoomRatio: 1.0}
        | {Base.FocalPlaneResolutionUnit: 2, Base.ExifImageWidth: 64, Base.ExifImageHeight: 32}
    )
    return tags.tobytes()


def ros1(folder):
    with rosbag1.Writer(folder / "seed") as bag:
        topic = bag.add_connection("/a", "a/msg/A", msgdef="int8 a", md5sum="0" * 32)
        for time_ns in (1, 2):
            bag.write(topic, time_ns, b"a")
    return (folder / "seed").read_bytes()


def mcap(_):
    bag = Writer(file := io.BytesIO(), compression=CompressionType.ZSTD)
    bag.start()
    topic = bag.register_channel("/a", "cdr", bag.register_schema("a/msg/A", "ros2msg", b""))
    for time_ns in (1, 2):
        bag.add_message(topic, time_ns, zstandard.compress(b"a" * 20), time_ns)
    bag.finish()
    return file.getvalue()


def sqlite(folder):
    with closing(sqlite3.connect(folder / "seed")) as bag:
        bag.executescript(
            "PRAGMA page_size = 512; CREATE TABLE topics(id, name, type, serialization_format);"
            "CREATE TABLE messages(topic_id, timestamp, data);"
            "INSERT INTO topics VALUES (1, '/a', 'a/msg/A', 'cdr'), (2, '/b', 'a/msg/A', 'cdr');"
            "INSERT INTO messages VALUES (1, 5, x'61'), (1, 6, x'62'), (2, 7, x'63');"
        )
    return (folder / "seed").read_bytes()


def metadata(folder):
    (folder / "a.mcap").write_bytes(mcap(folder))
    told = {"relative_file_paths": ["a.mcap", "b.mcap"], "message_count": 4}
    return yaml.safe_dump({"rosbag2_bagfile_information": told}).encode()


def tables(path, _):
    other, rows = ("links.txt", LINKS) if path.name == "nodes.txt" else ("nodes.txt", NODES)
    path.with_name(other).write_bytes(rows)
    assert np.isfinite(read_graph(path.parent).xy_m).all()


def poses(path, _):
    found = read_poses(path, ["a.jpg", "b.jpg", "c.jpg"], (), Reading(), Skipped())
    for pose in found.rows.values():
        assert pose is None or (abs(pose["lat_deg"]) <= 90 and not np.isinf(pose["time_s"]))


def telemetry(path, _):
    if found := telemetry_of([(0.0, 1.0, path.read_bytes())]):
        assert np.isfinite([*found.track.time_s, *found.track.lat_lng_deg.ravel()]).all()


def clip(path, _):
    assert np.isfinite(read_clip(path, 70).duration_s)


def osm(path, city):
    # A wide spacing, or a node that is moved across the world would be a million nodes.
    graph = read_streets(path, Reading(spacing=10_000)).graph
    assert np.isfinite(graph.xy_m).all()
    assert graph.street_name is None or "".join(graph.street_name).encode()
    read_buildings(path, city.graph, Skipped())


def tags(path, _):
    Image.new("RGB", (64, 32)).save(
        path.with_suffix(".jpg"), **{path.stem: path.read_bytes()[:60_000]}
    )
    found = read_tags(path.with_suffix(".jpg"))
    assert found.why_no_place or (abs(found.lat_deg) <= 90 and abs(found.lng_deg) <= 180)
    assert np.isfinite([found.time_s, found.fix_time_s, *found.tilt]).all()


def panoramax(path, _):
    class Client:
        def fetch(self, *_):
            return path.read_bytes()

    for item in search(Client(), "https://server.invalid", Box(47, 1, 49, 3)):
        photo = photo_of(item, None)
        assert min(photo.size_px) > 0 and np.isfinite([*photo.tilt, photo.shot.span_deg]).all()


def bag(path, _):
    with ExitStack() as opened:
        for drive in open_drives([path.parent if path.suffix == ".yaml" else path], opened):
            assert np.isfinite(drive.duration_s)
            for topic, received_ns, raw in drive.rows(drive.kinds):
                assert (type(topic), type(received_ns), type(raw)) == (str, int, bytes)


def config(path, _):
    validate(RunConfig, config_layer(str(path)))


READERS = {
    "nodes.txt": (NODES, tables),
    "links.txt": (LINKS, tables),
    "stops.csv": (PLACES, lambda path, _: read_landmarks(path)),
    "poses.csv": (POSES, poses),
    "routes.tsv": (ROUTES, read_routes),
    "track.gpx": (GPX, lambda path, _: read_gpx([path])),
    "gps5.gpmf": (GPS5, telemetry),
    "gps9.gpmf": (GPS9, telemetry),
    "boxes.mp4": (boxes, lambda path, _: read_settings(path)),
    "video.mp4": (mp4, clip),
    "map.osm": (OSM, osm),
    "map.osm.gz": (gzip.compress(OSM, mtime=0), osm),
    "map.json": (json.dumps(OVERPASS).encode(), osm),
    "map.pbf": (pbf, osm),
    "exif.bin": (exif, tags),
    "xmp.bin": (XMP, tags),
    "items.json": (json.dumps({"features": ITEMS, "numberMatched": 0}).encode(), panoramax),
    "drive.bag": (ros1, bag),
    "drive.mcap": (mcap, bag),
    "drive.mcap.zstd": (lambda folder: zstandard.compress(mcap(folder)), bag),
    "drive.db3": (sqlite, bag),
    "metadata.yaml": (metadata, bag),
    "config.yaml": (CONFIG, config),
    "board.yaml": (BOARD, config),
}


@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_is_read_or_refused_in_one_line(tmp_path, make_city, name):
    (seed, read), city = READERS[name], make_city([(10 * node, 0) for node in range(4)])
    (folder := tmp_path / "files").mkdir()
    sound, path = seed(folder) if callable(seed) else seed, folder / name
    path.write_bytes(sound)
    read(path, city)
    damage = damaged_json if path.suffix == ".json" else damaged
    for example in range(EXAMPLES):
        path.write_bytes(damage(sound, random.Random(example)))  # stays there if it fails
        try:
            read(path, city)
        except CitynavError as error:
            assert len(str(error).splitlines()) == 1 and len(str(error)) <= MAX_MESSAGE_CHARACTERS
            assert not str(error).endswith(": ")
