import io
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from citynav.city.sources.bags.frames import frame_band
from citynav.city.sources.bags.reader import at_times, open_bag
from citynav.city.sources.source import Reading
from citynav.errors import CitynavError


class Bag:
    """Messages reach the recorder late, each topic by its own delay."""

    def __init__(self, folder, form):
        self.ros1 = form == "bag"
        self.path = folder / ("drive.bag" if self.ros1 else "drive")
        self.store = get_typestore(Stores.ROS1_NOETIC if self.ros1 else Stores.ROS2_JAZZY)
        self.form, self.rows = form, []

    def make(self, kind, *values):
        return self.store.types[kind.replace("/", "/msg/")](*values)

    def add(self, topic, time_s, kind, *values):
        stamp = self.make("builtin_interfaces/Time", 1000 + int(time_s), round(time_s % 1 * 1e9))
        header = self.make("std_msgs/Header", *[0] * self.ros1, stamp, "base")
        received_ns = round((1000 + time_s + len(topic) / 3) * 1e9)
        self.rows.append((received_ns, topic, self.make(f"sensor_msgs/{kind}", header, *values)))

    def picture(self, time_s, rgb, topic="/pano"):
        if topic.endswith("compressed"):
            Image.fromarray(rgb).save(file := io.BytesIO(), "JPEG", quality=95)
            data = np.frombuffer(file.getvalue(), np.uint8)
            return self.add(topic, time_s, "CompressedImage", "rgb8; jpeg compressed bgr8", data)
        height, width, _ = rgb.shape
        rows = np.pad(rgb[..., ::-1].reshape(height, -1), ((0, 0), (0, 5)))
        self.add(topic, time_s, "Image", height, width, "bgr8", 0, rows.shape[1], rows.ravel())

    def fix(self, time_s, lat_deg, lng_deg, status=0):
        told = self.make("sensor_msgs/NavSatStatus", status, 1)
        self.add("/gps/fix", time_s, "NavSatFix", told, lat_deg, lng_deg, 0.0, np.zeros(9), 0)

    def imu(self, time_s, bearing_deg, covariance=0.0):
        half_rad = np.radians(90 - bearing_deg) / 2
        turn = self.make("geometry_msgs/Quaternion", 0.0, 0.0, np.sin(half_rad), np.cos(half_rad))
        still = self.make("geometry_msgs/Vector3", 0.0, 0.0, 0.0), np.zeros(9)
        self.add("/imu", time_s, "Imu", turn, np.full(9, covariance), *still, *still)

    def save(self):
        if self.ros1:
            writer, serialize = rosbag1.Writer(self.path), self.store.serialize_ros1
        else:
            plugin = rosbag2.StoragePlugin[self.form]
            writer = rosbag2.Writer(self.path, version=9, storage_plugin=plugin)
            serialize = self.store.serialize_cdr
        with writer:
            kinds = {topic: message.__msgtype__ for _, topic, message in self.rows}
            made = {t: writer.add_connection(t, k, typestore=self.store) for t, k in kinds.items()}
            for received_ns, topic, message in sorted(self.rows, key=lambda row: row[0]):
                writer.write(made[topic], received_ns, serialize(message, kinds[topic]))
        return self.path


@pytest.mark.parametrize(
    ("form", "topic"), [("bag", "/pano"), ("MCAP", "/pano/compressed"), ("SQLITE3", "/pano")]
)
def test_a_town_survives_a_round_trip(
    drive, tmp_path, imported, assert_is_the_village, form, topic
):
    bag = Bag(tmp_path, form)
    for second, frame in enumerate(drive):
        bag.picture(second, frame.rgb, topic)
        bag.fix(second, *frame[:2])
        bag.imu(second, frame.heading_deg)
    assert_is_the_village(imported(bag.save()))


@pytest.fixture
def eastwards(tmp_path, sphere):
    """11 m a second, with the fixes half way between the frames."""
    bag = Bag(tmp_path, "MCAP")
    for second in range(5):
        bag.picture(second, sphere(width=128))
        bag.picture(second, sphere(width=128)[:, :80], "/front")
        bag.fix(second + 0.5, 1.0, (second + 0.5) * 1e-4)
    return bag


def test_frames_fall_between_real_fixes_and_face_the_way_they_go(eastwards, imported, caplog):
    eastwards.fix(2, 5.0, 5.0, status=-1)
    eastwards.fix(3, np.nan, np.nan)
    eastwards.imu(2, 200, covariance=-1.0)
    graph = imported(next(eastwards.save().glob("*.mcap"))).graph
    assert graph.lng_deg == pytest.approx([1e-4, 2e-4, 3e-4, 4e-4])
    assert graph.heading_deg == pytest.approx(90)
    assert "no fix near them in time): frame000000" in caplog.text


def test_a_compass_that_disagrees_with_the_travel_is_reported(eastwards, imported, caplog):
    for second in range(5):
        eastwards.imu(second, 10)
    assert imported(eastwards.save()).graph.heading_deg == pytest.approx(10)
    assert "--heading-offset=80" in caplog.text
    assert imported(eastwards.path, heading_offset=80).graph.heading_deg == pytest.approx(90)


def test_a_wild_fix_and_a_damaged_message_are_skipped(eastwards, imported, caplog, monkeypatch):
    eastwards.fix(2.0, 1.01, 2e-4)
    eastwards.fix(3.0, 1.0, 3e-4, status=2)
    whole = eastwards.store.serialize_cdr

    def cut_short(message, kind):
        return whole(message, kind)[: 30 if "Fix" in kind and message.status.status == 2 else None]

    monkeypatch.setattr(eastwards.store, "serialize_cdr", cut_short)
    assert imported(eastwards.save()).graph.lat_deg == pytest.approx([1.0] * 4)
    assert "far off their track" in caplog.text and "damaged messages" in caplog.text


def test_two_panoramic_cameras_need_a_choice(eastwards, imported, sphere):
    eastwards.picture(1, sphere(width=128), "/roof")
    eastwards.picture(2, sphere(width=128), "/roof")
    with pytest.raises(CitynavError, match="choose one with --topic"):
        imported(eastwards.save())
    assert len(imported(eastwards.path, topic=("roof",)).graph) == 2
    with pytest.raises(CitynavError, match=r"--topic /front is no panorama.*80x64"):
        imported(eastwards.path, topic=("/front",))


def test_what_a_bag_lacks_is_said_with_what_it_has(tmp_path, imported, sphere):
    bag = Bag(tmp_path, "bag")
    bag.picture(0, sphere(width=128))
    with pytest.raises(CitynavError, match=r"no NavSatFix: its topics are /pano \(Image, 128x64"):
        imported(bag.save())
    bag.path.write_bytes(bag.path.read_bytes()[:-50])
    with pytest.raises(CitynavError, match=r"drive\.bag is damaged"):
        imported(bag.path)


def short_drive(folder, form, seconds=3):
    bag = Bag(folder, form)
    for second in range(seconds):
        bag.picture(second, np.full((4, 8, 3), 99, np.uint8))
        bag.fix(second, 1.0, second * 1e-4)
    return bag


def nodes_in(path):
    with open_bag(path, Reading()) as source:
        return len(source.checked_graph())


@pytest.mark.parametrize(
    ("form", "pattern"),
    [("bag", "*.bag"), ("MCAP", "*/*.mcap"), ("SQLITE3", "*/*.db3"), ("MCAP", "*/metadata.yaml")],
)
def test_a_cut_bag_is_refused_or_whole(tmp_path, outcomes_of_cuts, form, pattern):
    bag = short_drive(tmp_path, form).save()
    size = (path := next(tmp_path.glob(pattern))).stat().st_size
    sizes = [*range(0, size, size // 7), max(size - 4096, 0), size - 1]
    errors, results = outcomes_of_cuts(path, sizes, lambda: nodes_in(bag))
    named = bag if path.suffix == ".yaml" else path
    assert errors and all(str(named) in error for error in errors) and set(results) <= {3}


def test_a_bag_shorter_than_its_metadata_is_refused(tmp_path):
    whole, part = (short_drive(tmp_path / str(s), "MCAP", s).save() for s in (3, 2))
    (part / "drive.mcap").replace(whole / "drive.mcap")
    with pytest.raises(CitynavError, match=r"metadata\.yaml counts 6 messages, but leads to 4"):
        nodes_in(whole)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bag_beyond_a_limit_is_refused(tmp_path, png_claiming, monkeypatch):
    bag = short_drive(tmp_path, "MCAP")
    bag.add("/vast", 0, "CompressedImage", "png", np.frombuffer(png_claiming(16_386, 8_193), "u1"))
    with (
        pytest.raises(CitynavError, match="16386x8193, where a side may be 2 to 16,384"),
        open_bag(bag.save(), Reading(topic=("/vast",))),
    ):
        pass
    monkeypatch.setattr("citynav.city.sources.bags.reader.MAX_MESSAGES", 5)
    with pytest.raises(CitynavError, match="6 frames, fixes and turns, more than the 5 allowed"):
        nodes_in(bag.path)


@pytest.mark.parametrize("name", ["husky_gps_imu_odom", "spot_raw", "spot_compressed"])
def test_real_bags_without_a_panorama_are_refused(real_data, imported, name):
    with pytest.raises(CitynavError, match=r"no panoramic camera.*its topics are /"):
        imported(real_data / "bags" / f"{name}.bag")


def test_angles_are_interpolated_the_short_way_and_not_across_gaps():
    found = at_times([(1, 179.0), (0, 175.0), (2, -177.0), (60, 0.0)], np.array([-1, 1.5, 30, 60]))
    np.testing.assert_allclose(found[:, 0], [np.nan, -179, np.nan, 0])


@pytest.mark.parametrize(
    ("encoding", "tile"),
    [
        ("rgba8", [[200, 100, 50, 255]]),
        ("bgra8", [[50, 100, 200, 255]]),
        ("bayer_rggb8", [[200, 100], [100, 50]]),
        ("bayer_gbrg8", [[100, 50], [200, 100]]),
        ("yuv422", [[91, 123, 175, 123]]),
    ],
)
def test_encodings_give_one_colour(encoding, tile):
    rows = np.tile(np.uint8(tile), (16 // len(tile), 32 if "a8" in encoding else 16))
    frame = SimpleNamespace(encoding=encoding, width=32, height=16, step=rows.shape[1], data=rows)
    assert frame_band(frame)[48, 256].tolist() == pytest.approx([200, 100, 50], abs=3)


def test_frames_are_stored_for_a_large_wide_view(tmp_path, sphere, imported, dot_in_view):
    bag = Bag(tmp_path, "MCAP")
    for second in range(3):
        bag.picture(second, sphere(12, 8), "/round")
        bag.fix(second, 1.0, second * 1e-4)
    city = imported(bag.save(), topic="/round", view_size_px=224, view_field_deg=90)
    assert city.panoramas.shape == (3, 224, 896, 3)
    assert dot_in_view(city, 1, 90) == pytest.approx([12, 8], abs=0.6)
