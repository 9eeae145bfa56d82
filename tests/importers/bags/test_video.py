from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from citynav.city.view_sizes import DEFAULT_BAND
from citynav.errors import CitynavError
from citynav.importers.bags.reader import open_bags
from citynav.importers.bags.video import _Bits, _frame_num_bits
from citynav.importers.source import Reading

FRAMES, GROUP = 36, 12
FFMPEG, FOXGLOVE = "ffmpeg_image_transport_msgs/FFMPEGPacket", "foxglove_msgs/CompressedVideo"
FIELDS = {
    (FFMPEG, False): "std_msgs/Header header,int32 width,int32 height,string encoding,uint64 pts,"
    "uint8 flags,bool is_bigendian,uint8[] data",
    (FFMPEG, True): "Header header,uint8[] data,int32 img_width,int32 img_height,string encoding,"
    "uint64 pts,uint8 flags",
    (
        FOXGLOVE,
        False,
    ): "builtin_interfaces/Time timestamp,string frame_id,uint8[] data,string format",
    (FOXGLOVE, True): "time timestamp,string frame_id,uint8[] data,string format",
}
LANDSCAPE = np.random.default_rng(0).integers(60, 200, (8, 64, 1), np.uint8) + np.uint8([40, 0, 0])


def picture(second):
    """The landscape slides by, so that a frame needs those before it."""
    return LANDSCAPE.repeat(8, 0).repeat(8, 1)[:, 6 * second : 6 * second + 128].copy()


@cache
def packets(encoder, settings="bframes=0"):
    """The second at which each one's frame was taken, and its bytes."""
    context = av.CodecContext.create(encoder, "w")
    context.width, context.height, context.pix_fmt = 128, 64, "yuv420p"
    context.time_base, context.thread_count = Fraction(1, 10), 1
    settings += f":keyint={GROUP}:scenecut=0:b-adapt=0:qp=16"
    settings += ":log-level=none:pools=none" * (encoder == "libx265")
    context.options = {f"{encoder[3:]}-params": settings}
    frames = [av.VideoFrame.from_ndarray(picture(second)) for second in range(FRAMES)]
    for second, frame in enumerate(frames):
        frame.pts = second
    return [(each.pts, bytes(each)) for frame in [*frames, None] for each in context.encode(frame)]


@pytest.fixture
def film(new_bag, tmp_path):
    """A drive east by 0.0001 degrees a second, with a packet sent each second."""

    def save(stream, name, kind="sensor_msgs/CompressedImage", form="MCAP", lost=(), is_sent=False):
        bag = new_bag(tmp_path, form, is_prompt=True)
        if kind in (FFMPEG, FOXGLOVE):
            bag.store = get_typestore(Stores.ROS1_NOETIC if bag.ros1 else Stores.ROS2_JAZZY)
            fields = FIELDS[kind, bag.ros1].replace(",", "\n")
            bag.store.register(get_types_from_msg(fields, kind.replace("/", "/msg/")))
        for sent, (second, payload) in enumerate(stream):
            bag.fix(sent, 1.0, sent * 1e-4)
            head, data = (
                bag.header(sent if is_sent else second, "eye"),
                np.frombuffer(payload, "u1"),
            )
            values = {
                (FFMPEG, False): (head, 128, 64, name, second, 0, False, data),
                (FFMPEG, True): (head, data, 128, 64, name, second, 0),
                (FOXGLOVE, bag.ros1): (head.stamp, "eye", data, name),
            }.get((kind, bag.ros1), (head, name, data))
            if second not in lost:
                bag.rows.append(((1000 + sent) * 10**9, "/image/ffmpeg", bag.make(kind, *values)))
        return bag.save()

    return save


def seconds_shown(path, wanted=slice(None)):
    """Of the frames that are read, each of which must be the picture of its place."""
    with open_bags([path], Reading()) as [recording]:
        seconds = {shot.name: round(shot.lng_deg * 1e4) for shot in recording.shots[wanted]}
        jobs = dict(recording.decoders(seconds))
        for name, second in seconds.items():
            error = jobs[name](DEFAULT_BAND).source.rgb.astype(int) - picture(second)
            assert abs(error).mean() < 4, name
        return list(seconds.values())


@pytest.mark.parametrize(
    ("encoder", "name", "kind", "form"),
    [
        ("libx264", "h264", "sensor_msgs/CompressedImage", "bag"),
        ("libx265", "H265", "sensor_msgs/CompressedImage", "MCAP"),
        ("libx264", "libx264", FFMPEG, "bag"),
        ("libx265", "hevc;yuv420p;bgr8;bgr8", FFMPEG, "SQLITE3"),
        ("libx264", "h264", FOXGLOVE, "MCAP"),
        ("libx265", "h265", FOXGLOVE, "bag"),
    ],
)
def test_each_kind_of_packet_is_read(film, encoder, name, kind, form):
    path = film(packets(encoder), name, kind, form)
    assert seconds_shown(path, slice(None, None, 7)) == list(range(0, FRAMES, 7))


@pytest.mark.parametrize("is_sent", [False, True])
@pytest.mark.parametrize("is_open", [0, 1])
@pytest.mark.parametrize("encoder", ["libx264", "libx265"])
def test_reordered_frames_get_their_own_times(film, encoder, is_open, is_sent):
    stream = packets(encoder, f"bframes=2:open-gop={is_open}")
    assert [second for second, _ in stream[:2]] == [0, 3]
    path = film(stream, encoder, is_sent=is_sent)
    assert seconds_shown(path) == list(range(FRAMES))
    assert seconds_shown(path, slice(23, None, 4)) == [23, 27, 31, 35]


@pytest.mark.parametrize(
    ("encoder", "settings"),
    [
        ("libx264", "bframes=0"),
        ("libx264", "bframes=0:cabac=0:8x8dct=0:weightp=0"),
        ("libx264", "bframes=0:cqm=jvt:aud=1:slices=2"),
        ("libx265", "bframes=0"),
    ],
)
@pytest.mark.parametrize(
    ("lost", "skipped"),
    [
        ((0, 1, 2), range(12)),
        ((17,), range(17, 24)),
        ((12,), range(12, 24)),
        (range(5, 17), range(5, 24)),
    ],
)
def test_frames_are_skipped_from_a_loss_to_a_keyframe(film, encoder, settings, lost, skipped):
    path = film(packets(encoder, settings), encoder, lost=lost)
    assert seconds_shown(path) == [second for second in range(FRAMES) if second not in skipped]


@pytest.mark.parametrize("encoder", ["libx264", "libx265"])
@pytest.mark.parametrize(("lost", "whole"), [(1, [0, 2, 3, 4]), (6, [0, 1, 2, 3, 13])])
def test_a_loss_among_reordered_frames_shifts_no_other(film, encoder, lost, whole):
    path = film(packets(encoder, "bframes=2:b-pyramid=0"), encoder, lost=[lost])
    assert {*whole, *range(GROUP, FRAMES)} <= {*seconds_shown(path)}


@pytest.mark.parametrize("encoder", ["libx264", "libx265"])
def test_a_recording_may_begin_in_an_open_group(film, encoder):
    path = film(packets(encoder, "bframes=2:open-gop=1"), encoder, lost=range(4))
    assert seconds_shown(path) == list(range(GROUP, FRAMES))


def test_a_long_run_of_reordered_frames_is_no_loss(film):
    path = film(packets("libx264", "bframes=10:b-pyramid=0"), "h264")
    assert seconds_shown(path) == list(range(FRAMES))


def test_a_damaged_packet_counts_as_lost(film):
    stream = [(s, data[: len(data) // 2] if s == 17 else data) for s, data in packets("libx264")]
    assert seconds_shown(film(stream, "h264")) == [*range(17), *range(24, FRAMES)]


def test_scaling_lists_are_passed_over():
    start = f"{100:08b}{40:016b} 1 010 1 1 0 1"
    lists = "1 000010001 0 1" + "010" * 16 + "000 1" + "1" * 64 + "0"  # ended by -8; rising; flat
    text = (start + lists + "00110").replace(" ", "").ljust(400, "1")
    assert _frame_num_bits(_Bits(int(text, 2).to_bytes(50, "big"))) == 9


def test_a_video_becomes_a_city(film, imported, caplog):
    city = imported(film(packets("libx264"), "h264", lost=[0]), heading="travel")
    assert city.graph.lng_deg == pytest.approx(np.arange(GROUP, FRAMES) * 1e-4)
    assert "skipped 11 (video cut off from its keyframe)" in caplog.text


@pytest.mark.parametrize(
    ("name", "lost", "pixels", "why"),
    [
        ("h264", (0, 12, 24), 8192, "no keyframe"),
        ("av1", (), 8192, r"av1 video, where only H\.264 and H\.265"),
        ("h264", (), 8191, "128x64, over the 8,191 pixels allowed"),
    ],
)
def test_video_that_cannot_be_read_is_refused(film, monkeypatch, name, lost, pixels, why):
    monkeypatch.setattr("citynav.importers.bags.video.MAX_FRAME_PIXELS", pixels)
    with pytest.raises(CitynavError, match=f"has no camera.*{why}"):
        seconds_shown(film(packets("libx264"), name, lost=lost))
