import sqlite3
from contextlib import closing

import numpy as np
import pytest
from mcap.writer import Writer

from citynav.errors import CitynavError
from citynav.importers.bags.reader import open_bags
from citynav.importers.kinds import BAG, kind_of
from citynav.importers.source import Reading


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


@pytest.mark.parametrize("form", ["bag", "SQLITE3"])
def test_latched_topics_of_the_first_part_serve_the_rest(new_bag, tmp_path, shots_of, form):
    files = []
    for part in range(2):
        bag = new_bag(tmp_path, form, f"drive_{part}")
        if not part:
            bag.info("/cam/camera_info")
            bag.tf("base_link", "cam_link", (-90, 0, 0))
        for second in range(4 * part, 4 * part + 4):
            bag.picture(second, np.zeros((64, 80, 3), np.uint8), "/cam/image", "cam_link")
            bag.fix(second, 1.0, second * 1e-4)
        files.append(next(bag.save().glob("*.db3"), bag.path))
    found = [(shot.mount_deg, round(shot.span_deg)) for shot in shots_of(*files)]
    assert found == [(90, 90)] * 8


@pytest.mark.parametrize("layout", [{"use_chunking": False}, {"use_statistics": False}])
def test_an_mcap_of_another_writer(new_bag, tmp_path, shots_of, layout):
    bag = new_bag(tmp_path).drive(range(3))
    with (path := tmp_path / "other.mcap").open("wb") as file:
        (writer := Writer(file, **layout)).start()
        schema = writer.register_schema("acme.Scan", "protobuf", b"\xff\xfe")
        writer.add_message(writer.register_channel("/scan", "protobuf", schema), 10**12, b"", 0)
        for received_ns, topic, message in bag.rows:
            schema = writer.register_schema(message.__msgtype__, "unknown", b"")
            raw = bytes(bag.store.serialize_cdr(message, message.__msgtype__, little_endian=False))
            writer.add_message(writer.register_channel(topic, "cdr", schema), received_ns, raw, 0)
        writer.finish()
    assert [shot.time_s for shot in shots_of(path)] == [1000, 1001, 1002]


def test_metadata_may_list_many_topics_but_not_aliases_without_end(
    new_bag, tmp_path, shots_of, caplog
):
    folder = new_bag(tmp_path).drive(range(3)).save()
    notes = folder / "metadata.yaml"
    stale = notes.read_text().replace("message_count: 6", "message_count: 7")
    topic = ", ".join(f"key_of_a_qos_{n}: {2**63 - 1}" for n in range(30))
    notes.write_text(stale + "topics:\n" + f"- {{{topic}}}\n" * 2000)
    assert len(shots_of(folder)) == 3 and "counts 7 messages" in caplog.text
    merges = (f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 9}]}}\n" for n in range(12))
    notes.write_text(stale + "a0: &a0 {a: 1}\n" + "".join(merges))
    assert len(shots_of(folder)) == 3 and "more than the 500,000 values" in caplog.text
