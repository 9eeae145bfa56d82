import numpy as np
import pytest

from citynav.importers.bags.motion import Times, on_one_clock

NOW_S = 1.7e9 + np.arange(100.0)
LATER = np.arange(100) >= 60


def aligned(camera, fix=(NOW_S, NOW_S)):
    notes = []
    found = on_one_clock({"/camera": Times(*camera), "/fix": Times(*fix)}, "/fix", notes.append)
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


def test_a_short_lag_is_a_delay_and_is_reported():
    off_s, notes = aligned((NOW_S, NOW_S + 1.5))
    assert off_s == pytest.approx(0, abs=1e-3) and "1.5 s behind" in notes


def test_a_camera_on_the_wall_clock_in_a_slow_simulation():
    off_s, notes = aligned((NOW_S, NOW_S), (np.arange(100) / 2, NOW_S))
    assert off_s == pytest.approx(0, abs=1e-3) and "another clock" in notes
