import sqlite3
from contextlib import closing

import pytest

from citynav.city.sources.bags.reader import open_bags
from citynav.city.sources.kinds import BAG, kind_of
from citynav.city.sources.source import Reading
from citynav.errors import CitynavError


def test_parts_are_one_drive_and_other_drives_are_apart(new_bag, tmp_path, shots_of, caplog):
    parts = [
        new_bag(tmp_path, "bag", f"drive_{9 + n}").drive(range(3 * n, 3 * n + 3)).save()
        for n in range(3)
    ]
    new_bag(tmp_path, "MCAP", "later").drive(range(500, 504)).save()
    assert kind_of(tmp_path) is BAG
    with open_bags([tmp_path], Reading()) as recordings:
        assert [len(each.shots) for each in recordings] == [9, 4]
        assert [name for name, _ in recordings[0].decoders(["frame000007"])] == ["frame000007"]
    assert shots_of(*parts[::-1])[8].lng_deg == pytest.approx(8e-4)
    assert "split" not in caplog.text
    assert len(shots_of(parts[0])) == 3
    assert "2 more lie beside it (drive_10.bag, drive_11.bag)" in caplog.text


def test_a_part_that_was_never_closed_is_named(new_bag, tmp_path, shots_of, caplog):
    whole = new_bag(tmp_path, "bag", "drive_0").drive(range(3)).save().read_bytes()
    at = whole.index(b"index_pos=") + 10
    (active := tmp_path / "drive_1.bag.active").write_bytes(whole[:at] + bytes(8) + whole[at + 8 :])
    assert len(shots_of(tmp_path)) == 3 and "drive_1.bag.active was never closed" in caplog.text
    with pytest.raises(CitynavError, match="rosbag reindex"):
        shots_of(active)


def test_sensors_recorded_side_by_side_are_one_drive(new_bag, tmp_path, shots_of):
    for topic in ("/pano", "/gps/fix"):
        bag = new_bag(tmp_path, "bag", topic[-3:]).drive(range(4))
        bag.rows = [row for row in bag.rows if row[1] == topic]
        bag.save()
    assert len(shots_of(tmp_path)) == 4


@pytest.mark.parametrize("name", ["DRIVE.BAG", "drive.bag.active", "drive", "drive.mcap"])
def test_names_and_unused_definitions_do_not_matter(new_bag, tmp_path, shots_of, name):
    lidar = {"topic": "/lidar", "msgtype": "a/msg/Scan", "msgdef": "Lost[] all", "md5sum": "5" * 32}
    path = new_bag(tmp_path, "bag").drive(range(3)).save(unused=lidar).rename(tmp_path / name)
    assert kind_of(path) is BAG and len(shots_of(path)) == 3


@pytest.mark.parametrize("compression", [None, "FILE", "MESSAGE", "STORAGE"])
def test_metadata_is_not_needed(new_bag, tmp_path, shots_of, compression):
    folder = new_bag(tmp_path).drive(range(3), status=-2).save(compression)
    notes, file = folder / "metadata.yaml", next(folder.glob("*.mcap*"))
    notes.write_text(notes.read_text().replace("identifier: mcap", 'identifier: ""'))
    file.rename(folder / f"renamed{file.name.upper()}")
    assert len(shots_of(folder)) == 3
    notes.unlink()
    assert kind_of(folder) is BAG and len(shots_of(folder)) == 3


def test_unknown_qos_and_definitions_are_not_read(new_bag, tmp_path, shots_of):
    folder = new_bag(tmp_path, "SQLITE3", "plain").drive(range(3)).save()
    with closing(sqlite3.connect(folder / "plain.db3")) as base, base:
        base.execute("UPDATE topics SET offered_qos_profiles = '- new: ['")
        base.execute("UPDATE message_definitions SET encoding = 'unknown'")
    assert len(shots_of(folder.rename(tmp_path / "drive #1?"))) == 3
