"""Videos of a walk north, in which each frame's brightness tells its number."""

import re
import struct
from datetime import datetime, timedelta, timezone
from fractions import Fraction

import av
import numpy as np
import pytest

from citynav.city.cameras.pictures import PictureError
from citynav.city.geodesy import LocalFrame
from citynav.city.view_sizes import Band
from citynav.errors import CitynavError
from citynav.importers.importing import import_city
from citynav.importers.source import Reading
from citynav.importers.video import clip
from citynav.importers.video.reader import read_videos
from citynav.importers.video.telemetry import telemetry_of
from citynav.importers.video.track import Track, read_gpx

START, HERE, BAND = (
    datetime(2026, 5, 1, 12, tzinfo=timezone.utc),
    LocalFrame(48.0, 2.0),
    Band(128, 24),
)
TENTHS = range(60)
OWN_TAGS = {"movflags": "use_metadata_tags"}


def film(path, tenths=TENTHS, made=START, size=(64, 32), codec="libx264", **more):
    """The frame at `n` tenths of a second has brightness `4 n`, but for a white top left corner."""
    with av.open(str(path), "w", options=more.get("muxer", {})) as file:
        file.metadata.update(more.get("tags", {}))
        if made:
            file.metadata["creation_time"] = made.isoformat()
        coding = "keyint=20:min-keyint=20:scenecut=0:bframes=3:b-adapt=0" + more.get("coding", "")
        options = {"x264-params": coding, "x265-params": f"{coding}:log-level=none", "qp": "4"}
        stream = file.add_stream(codec, 10, options)
        (stream.width, stream.height), stream.pix_fmt = size, more.get("pixels", "yuv420p")
        if "rotation" in more:
            stream.set_display_rotation(more["rotation"], hflip=more.get("mirror", False))
        if "payloads" in more:
            (data := file.add_data_stream("bin_data")).time_base = Fraction(1, 10)
        for tenth in tenths:
            rgb = np.full((size[1], size[0], 3), 4 * tenth % 256, np.uint8)
            rgb[: size[1] // 4, : size[0] // 4] = 255
            rgb = more.get("picture", rgb)
            frame = av.VideoFrame.from_ndarray(rgb)
            frame.pts, frame.time_base = tenth, Fraction(1, 10)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        for second, each in enumerate(more.get("payloads", [])):
            packet = av.Packet(each)
            packet.stream, packet.time_base, packet.duration = data, data.time_base, 10
            packet.pts = packet.dts = 10 * second
            file.mux(packet)
    return path


def points(seconds, speed=10.0, east_m=0.0, tag="trkpt"):
    def point(second):
        lat, lng = HERE.to_lat_lng(np.array([east_m, speed * second]))
        time = (START + timedelta(seconds=second)).isoformat()
        return f'<{tag} lat="{lat:.8f}" lon="{lng:.8f}"><time>{time}</time></{tag}>'

    return "".join(map(point, seconds))


def gpx(*tracks):
    body = "".join(f"<trk><trkseg>{track}</trkseg></trk>" for track in tracks)
    return f'<gpx version="1.1" xmlns="http://www.topografix.com/GPX/1/1">{body}</gpx>'


@pytest.fixture
def read(tmp_path):
    def run(*paths, seconds=range(20), speed=10.0, **how):
        (tmp_path / "track.gpx").write_text(gpx(points(seconds, speed)))
        return read_videos(paths, Reading(**{"track": (tmp_path / "track.gpx",)} | how))

    return run


def north_m(shots):
    return np.array([HERE.to_xy_m(shot.lat_deg, shot.lng_deg)[1] for shot in shots])


def shown(recording, shots):
    jobs = dict(recording.decoders([shot.name for shot in shots]))
    return np.array([jobs[shot.name](BAND).rgb[12, 64].mean() / 4 for shot in shots])


def first_patch(recording, band=BAND):
    [(_, decode)] = recording.decoders([recording.shots[0].name])
    return decode(band)


def box(name, data):
    return struct.pack(">I4s", 8 + len(data), name) + data


def append_to_boxes(path, names, added):
    """To the innermost of nested boxes that end where the file's last `trak` or `moov` does."""
    data, start = bytearray(path.read_bytes()), 0
    for name in names:
        start = data.index(name, start + 8) - 4
        size = int.from_bytes(data[start : start + 4], "big")
        data[start : start + 4] = (size + len(added)).to_bytes(4, "big")
    path.write_bytes(data[: start + size] + added + data[start + size :])


def field(key, letter, data):
    return struct.pack(">4scBH", key, letter, 1, len(data)) + data + bytes(-len(data) % 4)


def payload(*fields):
    return field(b"DEVC", b"\0", field(b"STRM", b"\0", b"".join(fields)))


@pytest.mark.parametrize(
    ("name", "coding"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"coding": ":open-gop=1"}),
        ("a.mp4", {"tenths": [0, 1, 2, 5, 6, 9, 14, 15, 16, *range(20, 40), 44, 45, 51, 58]}),
        ("a.mp4", {"muxer": {"movflags": "frag_keyframe+empty_moov"}}),
        ("a.MOV", {"codec": "libx265", "pixels": "yuv420p10le"}),
        ("a.mkv", {}),
        ("a.ts", {}),
        ("a.avi", {"codec": "mjpeg", "pixels": "yuvj420p"}),
    ],
)
def test_each_shot_shows_the_frame_that_was_taken_where_it_stands(tmp_path, read, name, coding):
    [recording] = read(film(tmp_path / name, **coding), start_time=START)
    shots = recording.shots
    assert len(shots) > 12
    assert {shot.span_deg for shot in shots} == {360}
    assert north_m(shots) == pytest.approx(
        [10 * (shot.time_s - START.timestamp()) for shot in shots], abs=0.01
    )
    for some in (shots, shots[::-5]):
        assert shown(recording, some) == pytest.approx(north_m(some), abs=0.7)


def test_a_slow_walk_has_frames_for_a_path_and_decodes_only_those_asked_for(
    tmp_path, read, monkeypatch
):
    [recording] = read(film(tmp_path / "a.mp4"), speed=1.0)
    names = [shot.name for shot in recording.shots]
    assert len(names) == 31 and names[:2] == ["a.mp4@0.000", "a.mp4@0.200"]
    packets = []
    monkeypatch.setattr(clip, "_pts_of", lambda packet: packets.append(packet) or packet.pts)
    assert shown(recording, recording.shots[10:21:10]) == pytest.approx([20, 40], abs=0.7)
    assert [packet.is_keyframe for packet in packets] == [True, True]


def test_shots_are_listed_from_the_index(tmp_path, read, monkeypatch):
    video, packets = film(tmp_path / "a.mp4"), []
    monkeypatch.setattr(clip, "_CHECKED_FRAMES", 25)
    monkeypatch.setattr(clip, "_pts_of", lambda packet: packets.append(packet) or packet.pts)
    [recording] = read(video, field_of_view=360)
    assert len(packets) == 25
    assert shown(recording, recording.shots) == pytest.approx(north_m(recording.shots), abs=0.7)


def test_a_video_that_was_trimmed_without_recoding_starts_where_it_plays(tmp_path, read):
    trimmed = tmp_path / "trimmed.mp4"
    with av.open(str(film(tmp_path / "a.mp4"))) as whole, av.open(str(trimmed), "w") as file:
        stream = file.add_stream_from_template(whole.streams.video[0])
        for packet in list(whole.demux())[:-1]:
            ticks = int(1 / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts - ticks, packet.dts - ticks, stream
            file.mux(packet)
    [recording] = read(trimmed, start_time=START)
    shots = recording.shots
    assert north_m(shots)[0] < 3
    assert shown(recording, shots) == pytest.approx(10 + north_m(shots), abs=0.7)


def test_a_flat_video_needs_its_field_and_is_set_upright(tmp_path, read):
    video = film(tmp_path / "a.mp4", size=(64, 48), rotation=-90)
    with pytest.raises(CitynavError, match=r"flat \(48x64\).*--field-of-view"):
        read(video)
    [recording] = read(video, field_of_view=60)
    [(_, decode)] = recording.decoders([recording.shots[0].name])
    patch = decode(Band(128, 64))
    assert recording.shots[0].span_deg == pytest.approx(60)
    assert patch.seen[32].sum() == pytest.approx(128 / 6, abs=1)
    rows, columns = np.nonzero(patch.seen & (patch.rgb[..., 0] > 200))
    assert rows.max() < 32
    assert columns.min() > 64


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_every_display_matrix_is_applied(tmp_path, read, quarters, mirror):
    upright = np.zeros((48, 64, 3), np.uint8)
    upright[:16, :16], upright[:16, 48:] = 250, 120
    # A player turns the frame anticlockwise, and then mirrors it.
    stored = np.rot90(upright[:, ::-1] if mirror else upright, -quarters).copy()
    shape = {"size": stored.shape[1::-1], "rotation": 90 * quarters, "mirror": mirror}
    video = film(tmp_path / "a.mp4", range(3), picture=stored, **shape)
    [recording] = read(video, field_of_view=60, start_time=START)
    assert first_patch(recording).source.rgb == pytest.approx(upright, abs=8)


def test_a_flat_video_is_not_taken_for_a_sphere_by_its_shape(tmp_path, read):
    ramp = np.tile(np.uint8(np.linspace(20, 220, 64))[:, None], (32, 1, 3))
    video = film(tmp_path / "a.mp4", range(20), picture=ramp)
    with pytest.raises(CitynavError, match=r"edges do not meet: give --field-of-view"):
        read(video)
    assert read(video, field_of_view=360)[0].shots[0].span_deg == 360


@pytest.mark.parametrize(
    ("pose_deg", "marked_deg", "level_deg"),
    [((90, 20, 0), (0, 0), (0, 20)), ((0, 0, 15), (90, 0), (90, -15))],
)
def test_a_spheres_pose_levels_and_turns_it(
    tmp_path, read, sphere, pose_deg, marked_deg, level_deg
):
    picture = sphere(*marked_deg, width=256)
    video = film(tmp_path / "a.mp4", range(3), size=(256, 128), picture=picture)
    pose = box(b"prhd", struct.pack(">4x3i", *(angle << 16 for angle in pose_deg)))
    mapping = box(b"svhd", bytes(5)) + box(b"proj", pose + box(b"equi", bytes(20)))
    within = [b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"]
    append_to_boxes(video, within, box(b"sv3d", mapping))
    [recording] = read(video, start_time=START)
    down, across = np.argwhere(first_patch(recording, Band(360, 90)).rgb[..., 0] > 128).mean(axis=0)
    assert (across - 179.5, 44.5 - down) == pytest.approx(level_deg, abs=1)
    assert recording.shots[0].mount_deg == pose_deg[0]


def test_spherical_metadata_counts_above_the_shape(tmp_path, read):
    video = film(tmp_path / "a.mp4", size=(64, 48))
    tags = {"Spherical": "true", "Stitched": "true", "StitchingSoftware": "a"}
    tags["ProjectionType"] = "equirectangular"
    xml = "".join(f"<GSpherical:{key}>{value}</GSpherical:{key}>" for key, value in tags.items())
    spherical = bytes.fromhex("ffcc8263f8554a938814587a02521fdd") + xml.encode()
    append_to_boxes(video, [b"moov", b"trak"], box(b"uuid", spherical))
    assert read(video, field_of_view=70)[0].shots[0].span_deg == 360


@pytest.mark.parametrize(
    ("style", "diagonal_deg", "span_deg"), [(b"W", 150, 120), (b"L", 90, 77.3)]
)
def test_gopros_settings_give_the_field(tmp_path, read, style, diagonal_deg, span_deg):
    video = film(tmp_path / "a.mp4", size=(64, 48))
    settings = field(b"VFOV", b"c", style) + field(b"ZFOV", b"f", struct.pack(">f", diagonal_deg))
    append_to_boxes(video, [b"moov", b"udta"], box(b"GPMF", field(b"DEVC", b"\0", settings)))
    assert read(video)[0].shots[0].span_deg == pytest.approx(span_deg, abs=0.1)


def floats(key, *values):
    return field(key, b"f", np.array(values, ">f4").tobytes())


CURVE = [0, 2.1, 0.14, -1.0, 0.63]
OWN_MAP = (
    floats(b"ARUW", 8 / 7)
    + field(b"MXCF", b"c", b"x1\0\0x3\0\0x1y2")
    + floats(b"MAPX", 1.2, -0.8, -0.1)
    + field(b"MYCF", b"c", b"y1\0\0y1x2")
    + floats(b"MAPY", 1.0, -0.2)
)


@pytest.mark.parametrize(
    ("style", "told", "aspect", "unstretched"),
    [
        (b"W", b"", 16 / 9, (0.3, 0.2)),
        (b"H", OWN_MAP, 8 / 7, (0.3372, 0.1964)),
        (b"H", b"", 8 / 7, (0.3617, 0.1997)),
        (b"S", b"", 4 / 3, (0.3329, 0.1856)),
    ],
    ids=["Wide", "its own map", "HyperView", "SuperView"],
)
def test_a_gopros_lens_puts_a_mark_at_its_bearing(tmp_path, read, style, told, aspect, unstretched):
    """The mark lies 0.3 of the frame's width right of its middle, and 0.2 of its height below."""
    picture = np.zeros((180, 320, 3), np.uint8)
    picture[123:129, 253:259] = 255
    video = film(tmp_path / "a.mp4", range(3), size=(320, 180), picture=picture)
    settings = field(b"VFOV", b"c", style) + floats(b"POLY", *CURVE) + floats(b"ZMPL", 0.7) + told
    append_to_boxes(video, [b"moov", b"udta"], box(b"GPMF", field(b"DEVC", b"\0", settings)))
    [recording] = read(video, start_time=START)

    def angle_rad(x, y):
        return np.polyval(CURVE[::-1], 0.7 * np.hypot(x, y) / np.hypot(aspect / 2, 0.5))

    x, y = unstretched[0] * aspect, unstretched[1]
    right, down = np.sin(angle_rad(x, y)) * np.array([x, y]) / np.hypot(x, y)
    expected_deg = np.degrees([np.arcsin(down), np.arctan2(right, np.cos(angle_rad(x, y)))])
    found = np.argwhere(first_patch(recording, Band(720, 180)).rgb[..., 0] > 100).mean(axis=0)
    assert (found - (89.5, 359.5)) / 2 == pytest.approx(expected_deg, abs=0.4)
    span_deg = 2 * np.degrees(angle_rad(aspect / 2, 0))
    assert recording.shots[0].span_deg == pytest.approx(span_deg, abs=0.1)


def gps5(second, north_m):
    place = np.round(1e7 * np.array(HERE.to_lat_lng(np.array([0, north_m]))))
    return payload(
        field(b"GPSU", b"U", f"{START + timedelta(seconds=second):%y%m%d%H%M%S}.000".encode()),
        field(b"SCAL", b"l", struct.pack(">i", 10**7)),
        field(b"GPS5", b"l", np.array([*place, 0, 0, 0], ">i4").tobytes()),
    )


@pytest.mark.parametrize("has_gpx", [False, True])
def test_a_time_lapse_that_changes_speed_follows_its_receivers_clock(tmp_path, read, has_gpx):
    seconds = [0, 1, 2, 3, 8, 13]
    video = film(tmp_path / "a.mp4", payloads=[gps5(each, 10 * each) for each in seconds])
    [recording] = read(video) if has_gpx else read_videos([video], Reading())
    shots = [shot for shot in recording.shots if shot.name <= "a.mp4@5.000"]
    taken_s = np.interp([float(shot.name[6:]) for shot in shots], range(6), seconds)
    assert [shot.time_s - START.timestamp() for shot in shots] == pytest.approx(taken_s, abs=0.01)
    assert north_m(shots) == pytest.approx(10 * taken_s, abs=0.05)
    assert taken_s[-1] == 13


def test_a_receivers_wrong_first_time_does_not_make_a_time_lapse():
    seconds = [-400 * 86_400, 3, *range(2, 30)]
    found = telemetry_of((n, 1.0, gps5(second, n)) for n, second in enumerate(seconds))
    assert (found.start_s, found.elapsed_s(np.array(29.0))) == (START.timestamp(), 29)


@pytest.mark.parametrize(("taken_hz", "speed_up"), [(4, 2.5), (40, 0.25), (10.5, 1), (24, 1)])
def test_androids_time_lapse_and_slow_motion_are_placed_as_taken(
    tmp_path, read, taken_hz, speed_up
):
    tags = {"com.android.version": "14", "com.android.capture.fps": f"{taken_hz:f}"}
    end = START + timedelta(seconds=4 * speed_up)
    video = film(tmp_path / "a.mp4", range(40), end, tags=tags, muxer=OWN_TAGS)
    shots = read(video)[0].shots
    assert north_m([shots[0], shots[-1]]) == pytest.approx([0, 39 * speed_up], abs=0.01)


@pytest.mark.parametrize("epoch_s", [None, 0, 315_964_782], ids=["no time", "POSIX", "GPS"])
def test_a_camm_track_places_its_video(tmp_path, epoch_s):
    def records(second):
        place = HERE.to_lat_lng(np.array([0, 10.0 * second]))
        gyro = struct.pack("<2xH3f", 2, 0, 0, 0)
        if epoch_s is None:
            return gyro + struct.pack("<2xH3d", 5, *place, 0)
        fix, place = (0, (48.00001, 2)) if second == 2 else (3, place)
        time_s = START.timestamp() + second - epoch_s
        return struct.pack("<2xHdi2d7f", 6, time_s, fix, *place, 0, 3, *[0] * 5) + gyro

    made = START + timedelta(hours=2)
    video = film(tmp_path / "a.mp4", range(51), made, payloads=map(records, range(6)))
    video.write_bytes(video.read_bytes().replace(b"gpmd", b"camm"))
    [recording] = read_videos([video], Reading())
    shots = recording.shots
    assert north_m(shots) == pytest.approx(shown(recording, shots), abs=0.7)
    assert shots[0].time_s == (made if epoch_s is None else START).timestamp()


def test_gps5_is_scaled_and_spread_over_its_payload_and_bad_fixes_are_left_out():
    def second(n, fix=3, precision=150):
        rows = [(480_000_000 + 1000 * n + half, -20_000_000, 0, 0, 0) for half in (0, 500)]
        data = payload(
            field(b"GPSF", b"L", struct.pack(">I", fix)),
            field(b"GPSU", b"U", b"26050112000%d.000" % n),
            field(b"GPSP", b"S", struct.pack(">H", precision)),
            field(b"SCAL", b"l", struct.pack(">5i", 10**7, 10**7, 1000, 1000, 100)),
            field(b"GPS5", b"l", np.array(rows, ">i4").tobytes()),
        )
        return n, 1.0, data

    cut = (4, 1.0, second(4)[2][:-9])
    found = telemetry_of([second(0, fix=0), second(1), second(2, precision=9999), second(3), cut])
    assert found.track.time_s.tolist() == [1, 1.5, 3, 3.5]
    assert found.track.lat_lng_deg[:, 0] == pytest.approx(48 + 1e-4 * found.track.time_s, abs=1e-9)
    assert (found.track.lat_lng_deg[0, 1], found.start_s) == (-2, START.timestamp())


def test_gps9_has_a_time_and_a_fix_for_each_sample_and_tells_a_time_lapse():
    days = (START - datetime(2000, 1, 1, tzinfo=timezone.utc)).days
    rows = (
        struct.pack(">7i2H", 480_000_000 + n, 20_000_000, 0, 0, 0, days, 43_200_000 + 5000 * n, *q)
        for n, q in enumerate([(150, 3), (150, 0), (2000, 3), (150, 2)])
    )
    data = payload(
        field(b"TYPE", b"c", b"lllllllSS"),
        field(b"SCAL", b"l", struct.pack(">9i", 10**7, 10**7, 1000, 1000, 100, 1, 1000, 100, 1)),
        field(b"GPS9", b"?", b"".join(rows)),
    )
    found = telemetry_of([(0.0, 1.0, data)])
    assert found.track.time_s.tolist() == [0, 15]
    assert found.start_s == START.timestamp()
    assert found.elapsed_s(np.array([0.5, 1.0])) == pytest.approx([10, 20])


def test_a_real_gopro_clip_imports_where_it_was_filmed(real_data, tmp_path):
    video = real_data / "video" / "gopro_max_flat.mp4"
    first = read_videos([video], Reading())[0].shots[0]
    assert (first.lat_deg, first.lng_deg) == pytest.approx((33.12677, -117.3273436), abs=1e-7)
    assert first.span_deg == pytest.approx(119.6, abs=0.1)
    graph = import_city(video, tmp_path / "city").graph
    assert len(graph) >= 2
    assert abs(LocalFrame(*first[3:5]).to_xy_m(graph.lat_deg, graph.lng_deg)).max() < 15


def test_a_folder_of_chapters_is_one_walk(tmp_path):
    (card := tmp_path / "card").mkdir()
    film(card / "GX010042.MP4", range(30))
    film(card / "GX020042.MP4", range(30))
    (card / "GX010042.gpx").write_text(gpx(points(range(8))))
    (card / "._GX010042.MP4").write_text("macOS")
    (card / "GX010043.MP4").write_text("never finished")
    [recording] = read_videos([card], Reading())
    assert recording.skipped == {"videos that cannot serve": ["GX010043.MP4"]}
    second = [shot for shot in recording.shots if shot.name.startswith("GX02")]
    assert north_m(second) == pytest.approx(30 + shown(recording, second), abs=0.7)
    graph = import_city(card, tmp_path / "city").graph
    assert len(graph.edges) == len(graph) - 1 >= 5


@pytest.mark.parametrize(
    "names",
    [("0{}_NF", "0{}_NR"), ("{}_1", "{}_2"), ("F{}", "R{}"), ("front/{}", "rear/{}")],
    ids=range(4),
)
def test_files_of_the_same_time_are_one_bodys_cameras(tmp_path, read, names):
    for name in names:
        for second in (0, 3):
            (file := tmp_path / f"card/{name.format(second)}.mp4").parent.mkdir(0o777, True, True)
            film(file, range(30), START + timedelta(seconds=second))
    [recording] = read(tmp_path / "card")
    files = {shot.name.split(".")[0]: shot.camera for shot in recording.shots}
    assert files == {name.format(s): str(n) for n, name in enumerate(names) for s in (0, 3)}
    assert len({shot.track for shot in recording.shots}) == 1
    taken_s = np.array([shot.time_s - START.timestamp() for shot in recording.shots])
    assert north_m(recording.shots) == pytest.approx(10 * taken_s, abs=0.01)


def test_two_riders_at_the_same_time_are_two_recordings(tmp_path):
    for name, east_m in (("a", 0), ("b", 50)):
        film(tmp_path / f"{name}.mp4", range(30))
        (tmp_path / f"{name}.gpx").write_text(gpx(points(range(4), east_m=east_m)))
    assert [each.path.name for each in read_videos([tmp_path], Reading())] == ["a.mp4", "b.mp4"]


def test_start_time_corrects_every_video_by_as_much(tmp_path, read):
    local = START + timedelta(hours=2)
    videos = [film(tmp_path / f"{s}.mp4", made=local + timedelta(seconds=s)) for s in (0, 7, 30)]
    one, other = read(*videos, seconds=range(40), start_time=START)
    assert north_m([one.shots[0], one.shots[-1], other.shots[0]]) == pytest.approx(
        [0, 129, 300], abs=0.01
    )


@pytest.mark.parametrize(
    ("late_s", "message"),
    [
        (7200, "from 2026-05-01T14:00:00Z to .*14:00:06Z and .*12:00:00Z to .*:06Z.*--start-time"),
        (6, "its end: if so give --start-time 2026-05-01T12:00:00Z"),
        (None, "does not say when it began.*--start-time"),
    ],
)
def test_a_doubtful_clock_is_refused(tmp_path, read, late_s, message):
    made = late_s and START + timedelta(seconds=late_s)
    with pytest.raises(CitynavError, match=message):
        read(film(tmp_path / "a.mp4", made=made), seconds=range(7))


@pytest.mark.parametrize(
    ("seconds", "rival"),
    [
        (range(-10, 20), "that of its end: if so give --start-time 2026-05-01T11:59:54Z"),
        (range(0, 4000, 10), "local: if so give --start-time 2026-05-01T12:30:00Z"),
    ],
)
def test_a_time_with_no_zone_is_not_guessed_inside_a_long_track(tmp_path, read, seconds, rival):
    video = film(tmp_path / "a.mp4")
    with pytest.raises(CitynavError, match=f"{rival}, and if not --start-time .*T12:00:00Z"):
        read(video, seconds=seconds)
    [recording] = read(video, seconds=seconds, start_time=START)
    assert north_m(recording.shots)[0] == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize(
    "how", [{}, {"start_time": START.astimezone(timezone(timedelta(hours=2)))}]
)
def test_a_track_with_no_zone_is_refused_where_local_time_fits_too(tmp_path, how):
    apple = {"com.apple.quicktime.creationdate": "2026-05-01T14:00:00+0200"}
    video = film(tmp_path / "a.mp4", range(20), tags=apple, muxer=OWN_TAGS)

    def first_m(seconds, **how):
        (tmp_path / "a.gpx").write_text(gpx(points(seconds, 1.0)).replace("+00:00", ""))
        return north_m(read_videos([video], Reading(**how))[0].shots)[0]

    assert first_m(range(-10, 20), **how) == pytest.approx(0, abs=0.01)
    for seconds in (range(-100, 2000, 10), range(1700, 2000, 10)):
        with pytest.raises(CitynavError, match=r"times are local: .* --start-time \S*T12:30:00Z"):
            first_m(seconds, **how)
        settled = START + timedelta(minutes=30)
        assert first_m(seconds, start_time=settled) == pytest.approx(1800, abs=0.1)


def test_a_cameras_clock_is_not_believed_if_the_track_places_only_a_part(tmp_path, read):
    video = film(tmp_path / "a.mp4", range(600))
    with pytest.raises(CitynavError, match=r"places only \d+%: give --start-time"):
        read(video, seconds=range(20, 900))
    assert north_m(read(video, seconds=range(5, 900))[0].shots)[-1] > 100  # a late first fix


@pytest.mark.parametrize(
    "seconds",
    [
        [*range(-800, -700), *range(20, 900)],
        [*range(580), *range(800, 900)],
        [*range(200), *range(300, 900)],
    ],
    ids=["start", "end", "middle"],
)
def test_nor_is_it_believed_if_a_gap_in_the_track_hides_a_part(tmp_path, read, seconds):
    video = film(tmp_path / "a.mp4", range(0, 6000, 10))
    with pytest.raises(CitynavError, match=r"places only \d+%: give --start-time"):
        read(video, seconds=seconds)
    assert read(video, seconds=seconds, start_time=START)[0].skipped["no fix at their time"]


def test_a_short_tunnel_casts_no_doubt_on_a_cameras_clock(tmp_path, read):
    video = film(tmp_path / "a.mp4", range(0, 6000, 10))
    [recording] = read(video, seconds=[*range(200), *range(220, 900)])
    assert north_m(recording.shots)[[0, -1]] == pytest.approx([0, 5990], abs=20)


def test_a_time_lapse_that_is_not_marked_takes_its_factor_from_the_user(tmp_path):
    video = film(tmp_path / "a.mp4", range(20))
    (tmp_path / "a.gpx").write_text(gpx(points(range(12))))
    graph = import_city(video, tmp_path / "city", start_time=START, time_lapse=5).graph
    played_s = np.array([float(name[6:]) for name in graph.ids])
    assert HERE.to_xy_m(graph.lat_deg, graph.lng_deg)[:, 1] == pytest.approx(50 * played_s, abs=0.1)
    assert played_s.max() > 1.5
    with pytest.raises(CitynavError, match="time_lapse is 0: give a number"):
        import_city(video, tmp_path / "other", time_lapse=0)


def test_a_receivers_clock_counts_above_the_factor():
    found = telemetry_of(((n, 1.0, gps5(n, n)) for n in range(9)), speed_up=5)
    assert found.elapsed_s(np.array(8.0)) == 8


def test_one_video_vouches_for_its_cameras_clock(tmp_path, read, caplog):
    videos = [film(tmp_path / f"{s}.mp4", made=START + timedelta(seconds=s)) for s in (0, 30)]
    firsts = [recording.shots[0] for recording in read(*videos, seconds=range(60))]
    assert north_m(firsts) == pytest.approx([0, 300], abs=0.01)
    assert not caplog.text


@pytest.mark.parametrize(
    "tags",
    [
        {"com.android.version": "14"},
        {"com.apple.quicktime.creationdate": "2026-05-01T14:00:00+0200"},
    ],
)
def test_phones_clocks_are_known(tmp_path, read, tags):
    end, muxer = START + timedelta(seconds=6), {"movflags": "use_metadata_tags"}
    video = film(tmp_path / "a.mp4", made=end, tags=tags, muxer=muxer)
    [recording] = read(video, seconds=range(-4000, 4000, 10))
    assert recording.shots[0].time_s == pytest.approx(START.timestamp(), abs=0.01)


def test_frames_beyond_the_track_are_named(tmp_path, read, caplog):
    [recording] = read(film(tmp_path / "a.mp4"), seconds=range(3), start_time=START)
    assert "a.mp4@4.000" in recording.skipped["no fix at their time"]
    assert "places 50% of it" in caplog.text


def test_a_truncated_video_gives_what_it_holds_or_says_why_not(tmp_path, read, caplog):
    video = film(tmp_path / "a.mp4", muxer={"movflags": "faststart"})
    with av.open(str(video)) as file:
        cut = [packet.pos for packet in file.demux()][45] + 3
    video.write_bytes(video.read_bytes()[:cut])
    [recording] = read(video)
    assert "is cut short" in caplog.text
    assert 20 < north_m(recording.shots)[-1] < 58
    early = recording.shots[:6]
    assert shown(recording, early) == pytest.approx(north_m(early), abs=0.7)
    video.write_bytes(film(video).read_bytes()[:1500])
    with pytest.raises(CitynavError, match="cut short"):
        read(video)


def test_a_damaged_frame_fails_alone(tmp_path, read):
    video = film(tmp_path / "a.mp4")
    with av.open(str(video)) as file:
        start = [packet.pos for packet in file.demux() if packet.is_keyframe][1]
    data = video.read_bytes()
    video.write_bytes(data[:start] + b"\xff" * 20 + data[start + 20 :])
    [recording] = read(video, speed=1.0)
    jobs = dict(recording.decoders(["a.mp4@2.000", "a.mp4@4.000"]))
    with pytest.raises(PictureError, match="damaged frames"):
        jobs["a.mp4@2.000"](BAND)
    assert jobs["a.mp4@4.000"](BAND).rgb[12, 64].mean() == pytest.approx(160, abs=3)


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.360", "GoPro Player"), ("a.insv", "Insta360 Studio"), ("a.mp4", "is no video")],
)
def test_what_is_no_plain_video_is_refused(tmp_path, name, message):
    film(tmp_path / "other.mp4", range(3))
    (tmp_path / name).write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(CitynavError, match=message):
        import_city(tmp_path / name, tmp_path / "city")


def test_twin_fisheyes_are_not_taken_for_the_sphere(tmp_path):
    y, x = np.mgrid[-31.5:32, -31.5:32]
    twins = np.tile(np.uint8(150) * (np.hypot(x, y) < 31)[..., None], (1, 2, 3))
    (tmp_path / "a.gpx").write_text(gpx(points(range(7))))
    with pytest.raises(CitynavError, match="unstitched fisheye"):
        import_city(film(tmp_path / "a.mp4", size=(128, 64), picture=twins), tmp_path / "city")


def test_a_video_without_a_track_is_refused(tmp_path):
    with pytest.raises(CitynavError, match=r"give --track, or put a\.gpx beside it"):
        import_city(film(tmp_path / "a.mp4", range(3)), tmp_path / "city")


WALK = gpx(points(range(4)))


@pytest.mark.parametrize(
    "data",
    [
        WALK.encode("utf-8-sig"),
        WALK.encode("utf-16"),
        WALK.replace("<trk>", "<trk><name>Café</name>").encode("latin-1"),
        WALK.replace('"1.1"', '"1.0"').replace("GPX/1/1", "GPX/1/0").encode(),
        WALK.replace("T12", "T07").replace("+00:00", "-05:00").encode(),
        WALK.replace("+00:00", "").encode(),
        gpx(points([3, 2]) + "</trkseg><trkseg>" + points([0, 1])).encode(),
        gpx(points(range(4)), points([0.5, 1.5, 2.5], east_m=30)).encode(),
        f"<gpx><rte>{points(range(4), tag='rtept')}</rte></gpx>".encode(),
        re.sub("<(/?)", r"<\1g:", WALK).replace("xmlns", "xmlns:g").encode(),
        WALK.replace(
            "<trkseg>", "<trkseg><trkpt><time>2026-05-01T12:00:01.4Z</time></trkpt>"
        ).encode(),
        WALK.replace(
            "<trkseg>", '<trkseg><trkpt lat="" lon="?"><time>soon</time></trkpt>'
        ).encode(),
        WALK.replace("<time>", "<ele>n/a</ele><fix>3</fix><sat/><time>\n ").encode(),
        WALK.replace("<time>", "<extensions><a:time>1</a:time></extensions><time>").encode(),
        WALK.replace("<trk>", '<wpt lat="x"/><trk><name>Fish & chips</name>').encode(),
        f'\n<?xml version="1.0"?><!DOCTYPE gpx SYSTEM "absent.dtd">{WALK}\0\0'.encode(),
    ],
    ids=range(16),
)
def test_gpx_as_it_is_written(tmp_path, data):
    (tmp_path / "a.gpx").write_bytes(data)
    [place] = read_gpx([tmp_path / "a.gpx"]).places(np.array([START.timestamp() + 1.5]))
    assert HERE.to_xy_m(*place) == pytest.approx([0, 15], abs=0.01)


@pytest.mark.parametrize(("speed", "is_placed"), [(10.0, False), (0.05, True)])
def test_a_pause_is_crossed_only_where_the_receiver_stood(tmp_path, speed, is_placed):
    (tmp_path / "a.gpx").write_text(gpx(points([0, 1, 2, 100, 101], speed)))
    places = read_gpx([tmp_path / "a.gpx"]).places(START.timestamp() + np.array([1.5, 50]))
    assert np.isfinite(places[:, 0]).tolist() == [True, is_placed]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<gpx><rte><rtept lat="1" lon="2"/></rte></gpx>', "has no times"),
        ('<!DOCTYPE gpx [<!ENTITY a "b">]><gpx>&a;</gpx>', "entities"),
        ("<kml/>", "no GPX track"),
        (WALK[:-30], "damaged"),
        (WALK + " " * 1000, "larger than"),
    ],
    ids=range(5),
)
def test_gpx_that_cannot_serve_is_refused(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr("citynav.importers.video.track.MAX_GPX_BYTES", 1000)
    (tmp_path / "a.gpx").write_text(text)
    with pytest.raises(CitynavError, match=message):
        read_gpx([tmp_path / "a.gpx"])


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        ("FIT", b"\x0e\x20\x0a\x08\x10\0\0\0.FIT\0\0"),
        ("TCX", b'<?xml version="1.0"?>\n<TrainingCenterDatabase></TrainingCenterDatabase>'),
        ("NMEA", b"$GNRMC,120000.00,A,4800.000,N,00200.000,E,0.0,0.0,010526,,,A*00\r\n"),
    ],
)
def test_another_format_of_track_is_named(tmp_path, kind, data):
    video = film(tmp_path / "a.mp4", range(3))
    (track := tmp_path / f"a.{kind.lower()}").write_bytes(data)
    for given in ((track,), ()):
        with pytest.raises(CitynavError, match=f"in the {kind} format.*export it as GPX"):
            read_videos([video], Reading(track=given))


def track_of(time_s, xy_m):
    return Track.of(np.column_stack([time_s, *HERE.to_lat_lng(xy_m)]))


@pytest.mark.parametrize("rate_hz", [1, 18])
@pytest.mark.parametrize(
    ("lost_s", "off_m"),
    [
        ((), {20: 60}),
        ((), {0: 300, 1: 300}),
        ((), {39: -80}),
        (range(10, 18), {18: 90}),
        (range(10, 18), {18: 200, 19: 130, 20: 60}),
        (range(10, 18), {9: 90}),
        ([10, 11, 12, 14, 15, 16], {13: 90}),
    ],
    ids=range(7),
)
def test_no_frame_is_drawn_towards_a_wild_fix(rate_hz, lost_s, off_m):
    time_s = np.array([n / rate_hz for n in range(40 * rate_hz) if n // rate_hz not in lost_s])
    track = track_of(time_s, np.array([(off_m.get(int(t), 0), 1.5 * t) for t in time_s]))
    asked_s = np.arange(2, 38, 0.1)
    found_m = HERE.to_xy_m(*track.places(asked_s).T)
    assert found_m == pytest.approx(np.outer(asked_s, (0, 1.5)), abs=0.01)


def test_no_street_is_drawn_across_a_lasting_jump():
    track = track_of(np.arange(100), np.array([(90 * (t >= 50), 1.5 * t) for t in range(100)]))
    assert np.isnan(track.places(np.array([48.5, 49.5, 50.5]))[:, 0]).tolist() == [0, 1, 0]


@pytest.mark.parametrize("step_s", [0.1, 1, 3, 10])
def test_a_drive_that_stops_and_goes_keeps_every_fix(step_s):
    fine_s = np.arange(0, 600, 0.1)
    driven_m = (0.1 * (25 * np.sin(fine_s / 8) - 5).clip(0)).cumsum()
    time_s = np.arange(0, 599, step_s)
    noise_m = np.random.default_rng(0).normal(0, 2, (len(time_s), 2))
    track = track_of(time_s, noise_m + np.outer(np.interp(time_s, fine_s, driven_m), (0, 1)))
    assert track.time_s.tolist() == time_s.tolist()
    assert np.isfinite(track.places(time_s[1:] - step_s / 2)).all()


def test_a_fast_log_of_a_slow_receiver_is_no_series_of_jumps():
    time_s = np.arange(300) / 10
    track = track_of(time_s, np.outer(time_s // 1, (0, 25.0)))
    assert HERE.to_xy_m(*track.places(np.array([7.5]))[0]) == pytest.approx([0, 187.5], abs=0.01)
