import numpy as np
import pytest

from citynav.city.places import read_places
from citynav.city.view_sizes import DEFAULT_BAND
from citynav.errors import CitynavError
from citynav.importers.bags.motion import at_times
from citynav.importers.bags.reader import open_bags
from citynav.importers.source import Reading


@pytest.mark.parametrize(
    ("form", "topic"), [("bag", "/pano"), ("MCAP", "/pano/compressed"), ("SQLITE3", "/pano")]
)
def test_a_town_survives_a_round_trip(
    new_bag, drive, tmp_path, imported, assert_is_the_village, form, topic
):
    bag = new_bag(tmp_path, form)
    for second, frame in enumerate(drive):
        bag.picture(second, frame.rgb, topic)
        bag.fix(second, *frame[:2])
        bag.imu(second, frame.heading_deg)
    assert_is_the_village(imported(bag.save()))


@pytest.fixture
def eastwards(new_bag, tmp_path, sphere):
    """11 m a second, with the fixes half way between the frames."""
    bag = new_bag(tmp_path, "MCAP")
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


def test_the_compass_gives_the_heading_unless_travel_is_asked_for(eastwards, shots_of, imported):
    for second in range(5):
        eastwards.imu(second, 10)
    assert [shot.heading_deg for shot in shots_of(eastwards.save())] == pytest.approx([10] * 4)
    assert imported(eastwards.path, heading="travel").graph.heading_deg == pytest.approx(90)


def test_a_wild_fix_and_a_damaged_message_are_skipped(eastwards, imported, caplog, monkeypatch):
    eastwards.fix(2.0, 1.01, 2e-4)
    eastwards.fix(3.0, 1.0, 3e-4, status=2)
    whole = eastwards.store.serialize_cdr

    def cut_short(message, kind):
        return whole(message, kind)[: 30 if "Fix" in kind and message.status.status == 2 else None]

    monkeypatch.setattr(eastwards.store, "serialize_cdr", cut_short)
    assert imported(eastwards.save()).graph.lat_deg == pytest.approx([1.0] * 4)
    assert "far off their track" in caplog.text and "damaged messages" in caplog.text


def test_a_name_goes_to_the_nearest_frame_that_is_kept(new_bag, tmp_path, imported, sphere):
    """The first frame is on a stale fix, and the receiver has none for those from 5 to 9 s."""
    bag = new_bag(tmp_path, is_prompt=True)
    for second in range(14):
        bag.picture(second, sphere(width=128))
        bag.fix(second, 1.0 + (second == 0), second * 1e-4, status=-(5 <= second <= 9))
    bag.say(0.5, "Gate")
    bag.say(9.5, "Well")
    places = read_places(imported(bag.save()).path)
    assert places["Gate"][:2] == pytest.approx((1.0, 1e-4))
    assert places["Well"][:2] == pytest.approx((1.0, 10e-4))


def test_two_panoramic_cameras_need_a_choice(eastwards, imported, sphere):
    eastwards.picture(1, sphere(width=128), "/roof")
    eastwards.picture(2, sphere(width=128), "/roof")
    with pytest.raises(CitynavError, match="choose one with --topic"):
        imported(eastwards.save())
    assert len(imported(eastwards.path, topic=("roof",)).graph) == 2
    with pytest.raises(CitynavError, match=r"/front is no panorama.*80x64.*--field-of-view"):
        imported(eastwards.path, topic=("/front",))


def test_what_a_bag_lacks_is_said_with_what_it_has(new_bag, tmp_path, imported, sphere):
    bag = new_bag(tmp_path, "bag")
    bag.picture(0, sphere(width=128))
    with pytest.raises(CitynavError, match=r"no NavSatFix: its topics are /pano \(Image, 128x64"):
        imported(bag.save())
    bag.path.write_bytes(bag.path.read_bytes()[:-50])
    with pytest.raises(CitynavError, match=r"drive\.bag is damaged"):
        imported(bag.path)


@pytest.fixture
def short_drive(new_bag):
    def make(folder, form, seconds=3):
        return new_bag(folder, form).drive(range(seconds))

    return make


def nodes_in(path):
    with open_bags([path], Reading()) as [recording]:
        jobs = recording.decoders([shot.name for shot in recording.shots])
        return sum(job(DEFAULT_BAND).rgb.any() for _, job in jobs)


@pytest.mark.parametrize(
    ("form", "pattern"),
    [("bag", "*.bag"), ("MCAP", "*/*.mcap"), ("SQLITE3", "*/*.db3"), ("MCAP", "*/metadata.yaml")],
)
def test_a_cut_bag_is_refused_or_whole(short_drive, tmp_path, outcomes_of_cuts, form, pattern):
    bag = short_drive(tmp_path, form).save()
    size = (path := next(tmp_path.glob(pattern))).stat().st_size
    sizes = [*range(0, size, size // 7), max(size - 4096, 0), size - 1]
    errors, results = outcomes_of_cuts(path, sizes, lambda: nodes_in(bag))
    assert bool(errors) == (path.suffix != ".yaml")
    assert all(str(path) in error for error in errors) and set(results) <= {3}


def test_a_bag_shorter_than_its_metadata_is_reported(short_drive, tmp_path, caplog):
    whole, part = (short_drive(tmp_path / str(s), "MCAP", s).save() for s in (3, 2))
    (part / "drive.mcap").replace(whole / "drive.mcap")
    assert nodes_in(whole) == 2
    assert "metadata.yaml counts 6 messages, but leads to 4" in caplog.text


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bag_beyond_a_limit_is_refused(short_drive, tmp_path, png_claiming, monkeypatch):
    bag = short_drive(tmp_path, "MCAP")
    bag.add("/vast", 0, "CompressedImage", "png", np.frombuffer(png_claiming(16_386, 8_193), "u1"))
    with (
        pytest.raises(CitynavError, match="16386x8193, where a side may be 2 to 16,384"),
        open_bags([bag.save()], Reading(topic=("/vast",))),
    ):
        pass
    monkeypatch.setattr("citynav.importers.bags.reader.MAX_MESSAGES", 5)
    with pytest.raises(CitynavError, match="6 frames, fixes and turns, more than the 5 allowed"):
        nodes_in(bag.path)


@pytest.mark.parametrize("name", ["husky_gps_imu_odom", "spot_raw", "spot_compressed"])
def test_real_bags_without_a_camera_or_a_position_are_refused(real_data, imported, name):
    with pytest.raises(CitynavError, match=r"has no (camera|odometry).*its topics are /"):
        imported(real_data / "bags" / f"{name}.bag")


def test_angles_are_interpolated_the_short_way_and_not_across_gaps():
    found = at_times([(1, 179.0), (0, 175.0), (2, -177.0), (60, 0.0)], np.array([-1, 1.5, 30, 60]))
    np.testing.assert_allclose(found[:, 0], [np.nan, -179, np.nan, 0])


def test_frames_are_stored_for_a_large_wide_view(new_bag, tmp_path, sphere, imported, dot_in_view):
    bag = new_bag(tmp_path, "MCAP")
    for second in range(3):
        bag.picture(second, sphere(12, 8), "/round")
        bag.fix(second, 1.0, second * 1e-4)
    city = imported(bag.save(), topic="/round", view_size_px=224, view_field_deg=90)
    assert city.panoramas.shape == (3, 224, 896, 3)
    assert dot_in_view(city, 1, 90) == pytest.approx([12, 8], abs=0.6)
