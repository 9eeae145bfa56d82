"""Files that would take hours, fill the memory or crash a library."""

import bz2
import json
import os
import sqlite3
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path

import osmium
import pytest
import zstandard
from PIL import Image

from citynav.city.build import check_size
from citynav.city.places import read_landmarks
from citynav.city.store import open_city
from citynav.city.tables import Column, read_table
from citynav.errors import CitynavError
from citynav.importers.bags.storage import open_part
from citynav.importers.importing import import_city
from citynav.importers.leveldb import StreetLearnGraph, repeats_a_field
from citynav.importers.nodes_links import read_graph, read_tables
from citynav.importers.osm.streets import read_streets
from citynav.importers.source import Reading
from citynav.importers.video.track import read_gpx


@pytest.fixture
def too_many(tmp_path, monkeypatch):
    monkeypatch.setattr("citynav.city.build.MAX_NODES", 3)
    (folder := tmp_path / "tables").mkdir()
    (folder / "nodes.txt").write_text("".join(f"n{n},0,1,2.000{n}\n" for n in range(4)) * 2)
    (folder / "links.txt").write_text("n0,0,n1\nn1,0,n2\nn2,0,n3\n")
    return folder


def test_too_many_nodes_are_refused_before_a_link_is_read(too_many, tmp_path):
    (too_many / "links.txt").unlink()
    with pytest.raises(CitynavError, match="4 nodes are more than the 3 allowed"):
        import_city(too_many, tmp_path / "city")


@pytest.mark.parametrize("cut", [{"max_nodes": 3}, {"depth": 1}, {"bbox": (0, 0, 2, 2.00025)}])
def test_the_limit_applies_after_the_cut(too_many, tmp_path, monkeypatch, cut):
    monkeypatch.setattr(
        "citynav.importers.importing.build_rendered_city", lambda _, graph, *__: graph
    )
    assert len(import_city(too_many, tmp_path / "city", **cut)) == 3


def test_nodes_without_pictures_do_not_count(too_many):
    for name in ("n0", "n1"):
        Image.new("RGB", (8, 4)).save(too_many / f"{name}.jpg")
    assert len(read_tables(too_many, is_whole=True).graph) == 2


def test_one_long_id_does_not_widen_all(too_many):
    (too_many / "nodes.txt").write_text(f"{'n' * 256},0,1,2\n")
    with pytest.raises(CitynavError, match="line 1: the id has more than the 255"):
        read_graph(too_many)


@pytest.mark.parametrize("hubs", [1, 101], ids=["one node", "nodes at one place"])
def test_a_place_with_too_many_links(make_graph, hubs):
    ends = [(10 + end, 10) for end in range(101)]
    links = [*pairwise(range(hubs)), *((end % hubs, hubs + end) for end in range(101))]
    check_size(make_graph([(0, 0)] * hubs + ends, links[:-1]))
    with pytest.raises(CitynavError, match=r"101 links leave the place of node p0, .* 100 allowed"):
        check_size(make_graph([(0, 0)] * hubs + ends, links))


def test_a_stored_city_opens_however_many_links_a_node_has(make_city):
    city = make_city([(10 * n, 0) for n in range(200)], [(0, n) for n in range(1, 200)])
    assert open_city(city).graph.degree[0] == 199


def test_too_many_links_are_refused_before_a_picture_is_made(too_many, tmp_path, monkeypatch):
    monkeypatch.setattr("citynav.city.build.MAX_LINKS", 1)
    with pytest.raises(CitynavError, match="2 links are more than the 1 allowed"):
        import_city(too_many, tmp_path / "city", max_nodes=3)


@pytest.mark.parametrize(
    ("ways", "cause"), [(250, "more than the 2,000,000 nodes"), (60, "more than the 500,000")]
)
def test_long_ways_are_refused_before_their_nodes_are_made(tmp_path, monkeypatch, ways, cause):
    elements = [
        {"type": "way", "id": way + 1, "tags": {"highway": "road"}}
        | {"geometry": [{"lat": way / 1000, "lon": lon} for lon in (0, 0.81)]}
        for way in range(ways)
    ]
    (path := tmp_path / "a.osm").write_text(json.dumps({"elements": elements}))
    monkeypatch.delattr("citynav.importers.osm.streets.bearing_deg")
    with pytest.raises(CitynavError, match=cause):
        import_city(path, tmp_path / "city")


def test_fields_are_counted_as_the_parser_counts_them():
    graph = StreetLearnGraph(pano=[{"id": "p" * 100 * n} for n in range(5)], connection=[{}] * 4)
    numbers = b"\x08\xff\x01" + b"\x11" + b"*" * 8 + b"\x25" + b"*" * 4  # of each other wire type
    data = numbers + graph.SerializeToString()
    assert len(StreetLearnGraph.FromString(data).pano) == 5
    assert repeats_a_field(data, 4) and not repeats_a_field(data, 5)


TABLES = {
    "lines": ("\n" * 100_001, "more than the 100,000 lines"),
    "line": ("1," * 500_001, "line of more than the 1,000,000 characters"),
    "digits": (f"lat,lng\n{'1' * 100_000}x,2\n", r"line 2: lat is '1+\.\.\.1+x', not a number"),
    "brackets": ("(" * 100_000, "has no rows"),
    "underscore": ("lat,lng\n1_0,2\n", "lat is '1_0'"),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_past_a_limit(tmp_path, name):
    (path := tmp_path / "a.csv").write_text(TABLES[name][0])
    with pytest.raises(CitynavError, match=TABLES[name][1]):
        read_landmarks(path)


def test_stray_quotation_marks_take_in_no_line_twice(tmp_path):
    (path := tmp_path / "a.csv").write_text("lat,lng,a,b\n" + '1,2,x","y\n' * 20_000)
    with pytest.raises(CitynavError, match="line 2: a quotation mark is not closed"):
        read_landmarks(path)


def test_rows_past_those_that_show_the_layout_still_count(tmp_path, monkeypatch):
    monkeypatch.setattr("citynav.city.tables._TOP_LINES", 3)
    (path := tmp_path / "a.csv").write_text("lat,lng\n" + "1,2\n" * 5 + "lng,lat\n4,3\n")
    assert read_landmarks(path) == [(1, 2)] * 5 + [(3, 4)]
    path.write_text("lat,lng,floor\n" + "1,2\n" * 5 + "1,2,3\n")
    with pytest.raises(CitynavError, match="line 2: 2 values where other"):
        read_landmarks(path)
    path.write_text("#a,1\n" * 5 + "b,2\n")
    with pytest.raises(CitynavError, match="no rows"):
        list(read_table(path, [Column(("id",)), Column(("size",), 9)]))


def overpass(name):
    places = [{"lat": 0, "lon": 0}, {"lat": 0, "lon": 1e-4}]
    way = {"type": "way", "id": 1, "geometry": places, "tags": {"highway": "road", "name": name}}
    return json.dumps({"elements": [way]}).encode()


MAPS = {
    "packed": (bz2.compress(b"<osm>") + bz2.compress(b" " * 100_000) * 101, "100 times its size"),
    "tag": (b'<osm><node id="' + b"1" * 2_000_000, "a tag of more than 1 MB"),
    "deep": (b"<osm>" + b"<a>" * 40, "more than 32 deep"),
    "defaults": (
        b'<!DOCTYPE osm [<!-- ><osm> --><!ATTLIST a b CDATA "c">]><osm/>',
        "declares XML attr",
    ),
    "list": (overpass([0, 0]), 'tag "name" is no text'),
    "surrogate": (overpass("\ud800"), 'tag "name" is no text'),
}


@pytest.mark.parametrize("name", MAPS)
def test_a_map_past_a_limit(tmp_path, name):
    (path := tmp_path / "a.osm").write_bytes(MAPS[name][0])
    with pytest.raises(CitynavError, match=MAPS[name][1]):
        read_streets(path, Reading())


@pytest.mark.parametrize("packing", ["none", "zlib", "lz4"])
def test_a_pbf_is_read_however_packed_unless_a_tag_holds_a_zero(tmp_path, packing):
    path = tmp_path / "a.pbf"
    with osmium.SimpleWriter(osmium.io.File(str(path), f"pbf,pbf_compression={packing}")) as file:
        for node in (1, 2):
            file.add_node(osmium.osm.mutable.Node(id=node, location=(node * 1e-4, 0)))
        file.add_way(osmium.osm.mutable.Way(id=1, nodes=[1, 2], tags={"highway": "road"}))
    assert len(read_streets(path, Reading()).graph) == 2
    if packing != "zlib":  # whose checksum would notice
        path.write_bytes(path.read_bytes().replace(b"highway", b"hig\0way"))
        with pytest.raises(CitynavError, match="holds a zero byte"):
            read_streets(path, Reading())


def test_a_track_of_unfinished_namespaces(tmp_path):
    (path := tmp_path / "a.gpx").write_text("<gpx" + " xmlns" * 200_000)
    with pytest.raises(CitynavError, match="cut short"):
        read_gpx([path])


def test_a_bag_that_would_fill_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("citynav.importers.bags.storage._ANY_RATIO_BYTES", 1000)
    (path := tmp_path / "a.mcap.zstd").write_bytes(zstandard.compress(bytes(1_000_000)))
    with ExitStack() as opened, pytest.raises(CitynavError, match="1,000 times its size"):
        open_part(path, opened)


def test_a_bag_whose_messages_are_an_endless_query(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "a.db3")) as bag:
        bag.execute(
            "CREATE VIEW Messages AS WITH RECURSIVE m(topic_id) AS"
            " (SELECT 1 UNION ALL SELECT 1 FROM m) SELECT * FROM m"
        )
    with ExitStack() as opened, pytest.raises(CitynavError, match="are no table"):
        open_part(path, opened)


def test_a_table_may_come_through_the_shells_pipe():
    out, into = os.pipe()
    os.write(into, b"lat,lng\n40.5,-74\n")
    os.close(into)
    assert read_landmarks(Path(f"/dev/fd/{out}")) == [(40.5, -74)]
    os.close(out)
