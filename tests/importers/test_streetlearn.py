"""No real copy of the dataset is at hand: these are built from its published layouts."""

import io
import struct

import numpy as np
import plyvel
import pytest
from PIL import Image

from citynav.errors import CitynavError
from citynav.importers.leveldb import open_leveldb

IDS = ["-a", "b", "c_1"]
HEADINGS_DEG = [-9.9877, 100.0, 250.0]
DOT_DEG = 40.0


def field(number, value):
    """Protobuf's wire format, by hand, so that the importer's field numbers are checked."""

    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    if isinstance(value, float):
        return varint(number << 3 | 1) + struct.pack("<d", value)
    value = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(value)) + value


def place(row):
    return 51.53 + 1e-4 * row, -0.12


def pano(row, heading_deg):
    coords = field(1, place(row)[0]) + field(2, place(row)[1])
    known = field(1, IDS[row]) + field(3, "Pancras Road") + field(9, coords)
    return known + field(10, 70.0 + row) + field(13, heading_deg)


@pytest.fixture
def pictures(sphere):
    """Each shows the dot at one compass bearing, whatever its size and format."""
    files = []
    shapes = [((416, 208), "JPEG"), ((1632, 408), "JPEG"), ((640, 480), "PNG")]
    for heading_deg, (size, form) in zip(HEADINGS_DEG, shapes, strict=True):
        files.append(io.BytesIO())
        Image.fromarray(sphere(DOT_DEG - heading_deg, 10)).resize(size).save(files[-1], form)
    return [file.getvalue() for file in files]


@pytest.fixture
def check(dot_in_view):
    def assert_right(city):
        graph = city.graph
        assert graph.ids.tolist() == IDS and graph.edges.tolist() == [[0, 1], [1, 2]]
        np.testing.assert_allclose(graph.heading_deg, np.mod(HEADINGS_DEG, 360))
        np.testing.assert_allclose(graph.lat_deg, [place(row)[0] for row in range(3)])
        for node in range(3):
            assert dot_in_view(city, node, DOT_DEG - 15) == pytest.approx([15, 10], abs=0.6)

    return assert_right


@pytest.fixture(params=["snappy", None])
def leveldb(tmp_path, pictures, request):
    """Two panoramas lie in a table and the rest in the log. The graph's headings are wrong."""
    with plyvel.DB(str(tmp_path / "db"), create_if_missing=True, compression=request.param) as db:
        for row, picture in enumerate(pictures):
            if row == 2:
                db.compact_range()
            db.put(IDS[row].encode(), pano(row, HEADINGS_DEG[row]) + field(16, picture))
        links = field(3, field(1, "b") + field(3, "-a") + field(3, "c_1"))
        db.put(b"panos_connectivity", links + b"".join(field(5, pano(r, 0.0)) for r in range(3)))
    return tmp_path / "db"


def test_a_leveldb_is_read_and_never_written(leveldb, imported, check):
    assert list(leveldb.glob("*.ldb"))
    for number in range(1, 30):
        if not list(leveldb.glob(f"{number:06}.*")):
            (leveldb / f"{number:06}.ldb").write_bytes(b"left by a crash")
    before = {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in leveldb.iterdir()}
    city = imported(leveldb)
    check(city)
    assert city.graph.altitude_m.tolist() == [70, 71, 72]
    assert {f: (f.read_bytes(), f.stat().st_mtime_ns) for f in leveldb.iterdir()} == before


def test_a_leveldb_in_use_is_read_and_a_lost_picture_is_named(leveldb, imported, caplog):
    with plyvel.DB(str(leveldb)) as db:
        db.put(b"c_1", pano(2, 0.0))
        assert imported(leveldb).graph.ids.tolist() == IDS[:2]
    assert "skipped 1 (nodes with no picture): c_1" in caplog.text


@pytest.mark.parametrize("damage", [lambda t: t.unlink(), lambda t: t.write_bytes(b"x" * 999)])
def test_a_damaged_leveldb_is_refused(leveldb, imported, damage):
    damage(next(leveldb.glob("*.ldb")))
    with pytest.raises(CitynavError, match="db"):
        imported(leveldb)


def test_a_cut_leveldb_is_refused_or_whole(tmp_path, outcomes_of_cuts):
    """The graph is written first, so it outlives the panoramas that it lists."""
    folder = tmp_path / "db"
    with plyvel.DB(str(folder), create_if_missing=True) as db:
        db.put(b"panos_connectivity", b"".join(field(5, pano(row, 0.0)) for row in range(3)))
        db.compact_range()
        for row, node_id in enumerate(IDS):
            db.put(node_id.encode(), pano(row, 0.0) + field(16, "picture"))

    def read():
        with open_leveldb(folder) as source:
            return source.graph.ids.tolist()

    for pattern in ("CURRENT", "MANIFEST-*", "*.ldb", "*.log"):
        size = (path := max(folder.glob(pattern))).stat().st_size
        errors, results = outcomes_of_cuts(path, [0, size // 2, size - 1, size], read)
        assert all(str(folder) in error for error in errors)
        assert results and all(ids == IDS for ids in results)
    assert "it lacks panorama 'c_1'" in errors[-1]


def test_a_leveldb_beyond_a_limit_is_refused(leveldb, imported, png_claiming, monkeypatch):
    with plyvel.DB(str(leveldb)) as db:
        db.put(b"b", pano(1, 0.0) + field(16, png_claiming(20_000, 10_000)))
    with pytest.raises(CitynavError, match=r"db: the picture of node b .* 178 megapixels"):
        imported(leveldb)
    monkeypatch.setattr("citynav.importers.leveldb.MAX_UNCUT_NODES", 2)
    with pytest.raises(CitynavError, match="db has more than the 2 nodes allowed"):
        imported(leveldb)


def test_another_programs_leveldb_is_refused(tmp_path, imported):
    plyvel.DB(str(tmp_path / "db"), create_if_missing=True).close()
    with pytest.raises(CitynavError, match="no key panos_connectivity"):
        imported(tmp_path / "db")


def write_pictures(folder, pictures):
    folder.mkdir()
    for node_id, picture in zip(IDS, pictures, strict=True):
        (folder / f"{node_id}.jpg").write_bytes(picture)
    return folder


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_the_2019_folder(tmp_path, pictures, imported, check, png_claiming):
    folder = write_pictures(tmp_path / "jpegs_manhattan_2019", pictures)
    rows = [f"{IDS[r]},{HEADINGS_DEG[r]},{place(r)[0]},{place(r)[1]}\n" for r in range(3)]
    (folder / "nodes.txt").write_text("".join(rows))
    (folder / "links.txt").write_text("-a,0,b\nc_1,180,b\n")
    check(imported(folder))
    check(imported(tmp_path))
    (folder / "b.jpg").write_bytes(pictures[1][:900])
    with pytest.raises(CitynavError, match=r"b\.jpg"):
        imported(folder)
    (folder / "b.jpg").write_bytes(png_claiming(18_900, 9_450))
    with pytest.raises(CitynavError, match=r"b\.jpg .* 178 megapixels"):
        imported(folder)


@pytest.mark.parametrize("header", ["", "pano_id\tneighbor_id\n"])
@pytest.mark.parametrize(
    "resave", [str, lambda text: "\ufeff" + text.replace("\t", ";").replace("\n", "\r\n\r\n")]
)
def test_the_later_folder_beside_its_tables(tmp_path, pictures, imported, check, header, resave):
    folder = write_pictures(tmp_path / "jpegs_manhattan_2021", pictures)
    write_pictures(tmp_path / "jpegs_manhattan_touchdown_2022", pictures[::-1])
    nodes = "pano_date\tpano_id\tcoords.lat\tcoords.lng\tstreet_name\theading_deg\n" + "".join(
        f"2014-06\t{IDS[r]}\t{place(r)[0]}\t{place(r)[1]}\t5th Ave, NY\t{HEADINGS_DEG[r]}\n"
        for r in range(3)
    )
    (tmp_path / "manhattan_metadata_nodes.tsv").write_bytes(resave(nodes).encode())
    links = resave(header + "-a\tb\nb\tc_1\n")
    (tmp_path / "manhattan_metadata_links.tsv").write_bytes(links.encode())
    check(imported(tmp_path))
    (tmp_path / "manhattan_touchdown_metadata_nodes.tsv").write_text(nodes)
    check(imported(folder))
    with pytest.raises(CitynavError, match="several cities"):
        imported(tmp_path)
    for file in folder.iterdir():
        file.unlink()
    with pytest.raises(CitynavError, match="holds no picture"):
        imported(folder)


def test_both_forms_are_stored_for_a_large_wide_view(leveldb, tmp_path, pictures, imported, check):
    folder = write_pictures(tmp_path / "jpegs", pictures)
    rows = [f"{IDS[r]},{HEADINGS_DEG[r]},{place(r)[0]},{place(r)[1]}\n" for r in range(3)]
    (folder / "nodes.txt").write_text("".join(rows))
    (folder / "links.txt").write_text(f"{IDS[0]},0,{IDS[1]}\n{IDS[1]},0,{IDS[2]}\n")
    for source in (leveldb, folder):
        city = imported(source, view_size_px=224, view_field_deg=90)
        assert city.panoramas.shape == (3, 224, 896, 3)
        check(city)


def test_a_leveldbs_street_names_are_kept(leveldb):
    with open_leveldb(leveldb) as source:
        assert source.graph.street_name.tolist() == ["Pancras Road"] * 2
