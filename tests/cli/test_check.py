import itertools
import json

import cv2
import numpy as np
import pytest


@pytest.mark.parametrize("share", ["within_tolerance", "sure_and_wrong", "lost"])
def test_each_frame_is_known_wrong_or_lost(
    command, mapped_run, record_street, town, village, tmp_path, monkeypatch, share
):
    monkeypatch.setattr("tqdm.std.time", itertools.count().__next__)
    city, off_m = village if share == "lost" else town, 20 * (share == "sure_and_wrong")
    record_street(tmp_path / "walk", city, np.arange(0, 150, 3), off_m=off_m)
    status, output, errors = command(
        f"check {mapped_run} walk --field-of-view 80 --json --map m.png"
    )
    found = json.loads(output)
    assert status == 0 and found["frames"] == 50 and found[share] >= 0.9
    assert found["within_tolerance"] + found["lost"] + found["sure_and_wrong"] == pytest.approx(1)
    assert (found["recall_at_1"] or 0) > 0.8 or share != "within_tolerance"
    assert (tmp_path / "m-matches.png").exists()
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
