import numpy as np
import pavement_world
import pytest

from citynav.errors import CitynavError
from citynav.importers.bags.motion import Times, on_one_clock

NOW_S = 1.7e9 + np.arange(100.0)
LATER = np.arange(100) >= 60


def aligned(camera, fix=(NOW_S, NOW_S)):
    notes = []
    topics = {"/camera": Times(*camera), "/fix": Times(*fix)}
    found, doubts = on_one_clock(topics, "/fix", notes.append)
    assert not doubts
    return found["/camera"] - found["/fix"], " ".join(notes)


@pytest.mark.parametrize(
    ("stamp_s", "said"),
    [
        (NOW_S + 37, "37.0 s ahead"),
        (NOW_S + 2, "2.0 s ahead"),
        (NOW_S - 18, "18.0 s behind"),
        (NOW_S - 1.7e9 + 500, "clocks differ"),
        (NOW_S * 0, "zero or frozen"),
        (NOW_S * 0 + 1.7e9, "zero or frozen"),
        (NOW_S + 3600 * LATER, "jumps"),
        (NOW_S - 20 * ~LATER, "jumps"),
        (np.minimum(NOW_S, NOW_S[60]), ""),
    ],
)
def test_either_topic_may_be_on_another_clock(stamp_s, said):
    off_s, notes = aligned((stamp_s, NOW_S))
    assert off_s == pytest.approx(0, abs=1e-3) and said in notes
    assert aligned((NOW_S, NOW_S), (stamp_s, NOW_S))[0] == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize(
    ("camera_s", "fix_s"),
    [
        (NOW_S * 0, NOW_S * 0),
        (NOW_S / 1000, NOW_S / 1000 + 0.1),
        (NOW_S + 100, NOW_S),
        (NOW_S + 20, NOW_S),
        (NOW_S * 3, NOW_S * 3),
        (NOW_S + 9e6, NOW_S + 9e6),
    ],
)
def test_agreeing_stamps_are_believed_whenever_they_were_received(camera_s, fix_s):
    off_s, notes = aligned((NOW_S, camera_s), (NOW_S, fix_s))
    assert off_s == pytest.approx(0, abs=1e-3) and not notes


def test_a_camera_on_the_wall_clock_in_a_slow_simulation():
    off_s, notes = aligned((NOW_S, NOW_S), (np.arange(100) / 2, NOW_S))
    assert off_s == pytest.approx(0, abs=1e-3) and "another clock" in notes


def lag(bag, topic, seconds, cause):
    """Delays a topic's messages on their way to the recorder, or sets its clock back."""
    for row, (received_ns, name, message) in enumerate(bag.rows):
        if name == topic and cause == "latency":
            bag.rows[row] = received_ns + seconds * 10**9, name, message
        elif name == topic:
            message.header.stamp.sec -= seconds
    return bag.save()


@pytest.mark.parametrize("cause", ["latency", "clocks that differ"])
@pytest.mark.parametrize("topic", ["/image", "/gps/fix", "/odom"])
def test_the_pictures_tell_latency_from_a_wrong_clock(
    new_bag, tmp_path, pavement, shots_of, caplog, topic, cause
):
    drive, bag = pavement.drive(), new_bag(tmp_path, is_prompt=True)
    for row, fix in list(enumerate(drive.gps()))[::2]:
        time_s, odometry = drive.time_s[row], drive.odometry[row]
        bag.picture(time_s, drive.rgb[row], "/image")
        bag.fix(time_s, *fix)
        if topic == "/odom":
            bag.pose(time_s, odometry.real, odometry.imag, np.degrees(drive.odometry_rad[row]))
    bag.info("/camera_info", drive.rgb.shape[2:0:-1], pavement_world.FOCAL_PX)
    shots = shots_of(lag(bag, topic, 3, cause))
    places = pavement.place(*np.array([shot[3:5] for shot in shots]).T)
    assert abs(places - drive.place[::2]).max() < 0.01
    assert f"this was taken for {cause}" in caplog.text


@pytest.mark.parametrize(("cause", "clock"), [("latency", "stamp"), ("clock", "receipt")])
def test_a_lag_that_the_pictures_cannot_explain_needs_a_choice(
    new_bag, tmp_path, shots_of, cause, clock
):
    path = lag(new_bag(tmp_path, is_prompt=True).drive(range(9)), "/pano", 2, cause)
    with pytest.raises(CitynavError, match=f"2.0 s behind /gps/fix.*--topic.*/gps/fix@{clock}"):
        shots_of(path)
    shots = shots_of(path, topic=(f"/gps/fix@{clock}",))
    assert [shot.lng_deg for shot in shots] == pytest.approx(np.arange(9) * 1e-4)


def test_a_lag_that_moves_no_frame_far_is_only_reported(new_bag, tmp_path, shots_of, caplog):
    bag = new_bag(tmp_path, is_prompt=True)
    for second in range(9):
        bag.picture(second, np.zeros((4, 8, 3), np.uint8))
        bag.fix(second, 1.0, second * 1e-5)
    shots = shots_of(lag(bag, "/pano", 1, "latency"))
    assert [shot.lng_deg for shot in shots] == pytest.approx(np.arange(9) * 1e-5)
    assert "1.0 s behind" in caplog.text
