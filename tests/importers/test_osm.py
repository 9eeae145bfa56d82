import bz2
import gzip
import os
import re

import numpy as np
import osmium
import pytest

from citynav.city.geodesy import LocalFrame
from citynav.errors import CitynavError
from citynav.importers.osm.buildings import height_m
from citynav.importers.osm.file import MAX_FILE_BYTES
from citynav.importers.osm.streets import read_streets
from citynav.importers.source import Reading

FRAME = LocalFrame(-33.9, 18.4)
STREET = {"highway": "residential"}
MAIN = ([(0, 0), (100, 0)], STREET)


def box(west, south, east, north):
    return [(west, south), (east, south), (east, north), (west, north), (west, south)]


def write_osm(path, ways, relations="", sign=1):
    """Ways are points in metres, and tags; those with a point in common share its node."""
    ids = {xy: sign * n for n, xy in enumerate({xy for line, _ in ways for xy in line}, 1)}
    places = {n: FRAME.to_lat_lng(np.array(xy)) for xy, n in ids.items() if xy}
    text = "".join(f'<node id="{n}" lat="{y:.7f}" lon="{x:.7f}"/>' for n, (y, x) in places.items())
    for number, (line, tags) in enumerate(ways, 1):
        text += f'<way id="{number}">' + "".join(f'<nd ref="{ids[xy]}"/>' for xy in line)
        text += "".join(f'<tag k="{k}" v="{v}"/>' for k, v in tags.items()) + "</way>"
    path.write_text(f'<osm version="0.6">{text}{relations}</osm>')
    return path


@pytest.fixture
def osm(tmp_path):
    return lambda *arguments, **options: write_osm(tmp_path / "town.osm", *arguments, **options)


def node_at(city, xy_m):
    xy = FRAME.to_xy_m(city.graph.lat_deg, city.graph.lng_deg)
    return np.linalg.norm(xy - xy_m, axis=1).argmin()


def column(city, xy_m, facing_deg):
    """The middle of a view, from the top down."""
    return city.views(np.array([node_at(city, xy_m)]), np.array([facing_deg * 1.0]))[0, :, 42]


def skyline_deg(city, xy_m, facing_deg):
    """How high a red building reaches; the sky is bluer than it is red."""
    pixels = column(city, xy_m, facing_deg).astype(int)
    red = np.flatnonzero(pixels[:, 0] > pixels[:, 2] + 40)
    return np.degrees(np.arctan((42 - red[0]) / 42 * np.tan(np.pi / 6))) if len(red) else 0


RED = {"building": "yes", "building:colour": "red"}


@pytest.mark.parametrize("sign", [1, -1])
def test_streets_meet_only_where_they_share_a_node(osm, sign):
    ways = [
        ([(0, 0), (3, 0), (50, 0), (100, 0)], STREET),
        ([(50, 0), (50, 60)], STREET),
        ([(20, -30), (20, 30)], STREET | {"bridge": "yes", "layer": "1"}),
        ([(0, 0), (0, 50)], {"highway": "footway"}),
        (box(200, 0, 220, 20), STREET),
    ]
    graph = read_streets(osm(ways, sign=sign), Reading()).graph
    assert sorted(np.bincount(graph.piece)) == [7, 8, 17] and graph.degree.max() == 3
    length_m = np.linalg.norm(np.subtract(*graph.xy_m[graph.edges.T]), axis=1)
    assert length_m == pytest.approx(10, abs=0.05)
    assert len(read_streets(osm(ways), Reading(footpaths=True)).graph) == 37


def test_every_format_gives_one_city(osm, imported, tmp_path):
    path = osm([MAIN, (box(30, 20, 70, 40), RED)])
    (tmp_path / "a.OSM.bz2").write_bytes(bz2.compress(path.read_bytes()))
    with osmium.SimpleWriter(str(tmp_path / "a.osm.pbf")) as writer:
        for each in osmium.FileProcessor(str(path)):
            writer.add(each)
    cities = [imported(tmp_path / name) for name in ("town.osm", "a.OSM.bz2", "a.osm.pbf")]
    assert len({city.fingerprint for city in cities}) == 1
    assert "OpenStreetMap contributors" in cities[0].credit


def test_a_way_deleted_in_josm_stays_deleted(osm):
    path = osm([MAIN, ([(100, 0), (100, 50)], STREET)])
    path.write_text(path.read_text().replace('<way id="2"', '<way id="2" action="delete"'))
    assert len(read_streets(path, Reading()).graph) == 11


def test_a_missing_node_breaks_its_way_and_is_not_bridged(osm, imported, caplog):
    city = imported(osm([([(0, 0), (20, 0), None, (80, 0), (100, 0)], STREET)]))
    assert np.bincount(city.graph.piece).tolist() == [3, 3]
    assert "way 1" in caplog.text and "invented" in caplog.text


def test_heights_are_real_and_parts_have_their_own(osm, imported):
    ways = [
        MAIN,
        (box(0, 30, 100, 60), RED | {"height": "300"}),
        (box(0, 30, 50, 60), {"building:part": "yes", "height": "12.5"}),
        (box(50, 30, 100, 60), {"building:part": "yes", "height": "57.4 ft"}),
    ]
    city = imported(osm(ways))
    assert skyline_deg(city, (20, 0), 0) == pytest.approx(np.degrees(np.arctan(10 / 30)), abs=1)
    assert skyline_deg(city, (80, 0), 0) == pytest.approx(np.degrees(np.arctan(15 / 30)), abs=1)
    assert skyline_deg(city, (20, 0), 180) == 0


def test_a_multipolygon_in_pieces_keeps_its_courtyard(osm, imported):
    outer = box(-60, -60, 160, 60)
    ways = [MAIN, (outer[:3], {}), (outer[2:], {}), (box(-30, -30, 130, 30), {})]
    members = "".join(f'<member type="way" ref="{n}" role=""/>' for n in (2, 3, 4))
    tags = RED | {"type": "multipolygon", "height": "12.5"}
    members += "".join(f'<tag k="{k}" v="{v}"/>' for k, v in tags.items())
    city = imported(osm(ways, f'<relation id="1">{members}</relation>'))
    assert [skyline_deg(city, (50, 0), b) for b in (0, 180)] == pytest.approx([18.4] * 2, abs=1)


def test_a_street_under_a_building_has_a_ceiling_and_a_way_out(osm, imported):
    city = imported(osm([MAIN, (box(35, -20, 65, 20), RED | {"height": "30"})]))
    inside = column(city, (50, 0), 90)
    assert inside[:20].max() < 70 and inside[34:41].min() > 120
    assert skyline_deg(city, (0, 0), 90) > 29 and column(city, (0, 0), 90)[40].min() > 120


def test_a_tunnel_leaves_the_buildings_above_it_whole(osm, imported):
    tunnel = ([(50, 100), (50, -100)], STREET | {"tunnel": "yes", "layer": "-1"})
    city = imported(osm([MAIN, tunnel, (box(30, 20, 70, 40), RED)]))
    assert city.graph.piece.max() == 1 and city.graph.underground.sum() == 21
    assert len(city.scene().walls) == 4
    assert column(city, (50, -50), 0)[:30].max() < 80


def test_a_tunnel_is_lit_at_night(osm, imported):
    source = osm([MAIN, ([(50, 100), (50, -100)], STREET | {"tunnel": "yes", "layer": "-1"})])
    noon, night = (column(imported(source, day=day), (50, -50), 90).mean() for day in (0, 4))
    assert night > 0.6 * noon


def test_real_buildings_stand_around_an_imported_graph(osm, imported, tmp_path):
    folder = tmp_path / "graph"
    folder.mkdir()
    rows = [(x, *FRAME.to_lat_lng(np.array([x, 0]))) for x in (40, 50)]
    (folder / "nodes.txt").write_text("".join(f"{x},123,{lat},{lng}\n" for x, lat, lng in rows))
    (folder / "links.txt").write_text("40,0,50\n")
    city = imported(folder, osm([(box(0, 30, 100, 60), RED | {"height": "12.5"})]))
    assert skyline_deg(city, (50, 0), 0) == pytest.approx(18.4, abs=1) and city.credit
    with pytest.raises(CitynavError, match="has none near"):
        imported(folder, osm([(box(5000, 30, 5100, 60), RED)]))


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"height": "18m", "building:levels": "2"}, 18),
        ({"height": "12,5"}, 12.5),
        ({"height": "1,200 ft"}, 365.76),
        ({"height": "100'"}, 30.48),
        ({"height": "tall", "building:levels": "4;5", "roof:levels": "1"}, 17),
        ({"height": "-3"}, None),
        ({"height": "99999"}, None),
    ],
)
def test_heights_as_mappers_write_them(tags, expected):
    assert height_m(tags) == pytest.approx(expected)


def test_files_without_streets_or_an_end_are_refused(osm, imported):
    with pytest.raises(CitynavError, match="holds no streets"):
        imported(osm([(box(0, 0, 9, 9), RED)]))
    path = osm([MAIN])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(CitynavError, match=r"town\.osm is damaged"):
        imported(path)


@pytest.mark.parametrize(
    ("name", "pack"), [("a.osm", bytes), ("a.osm.bz2", bz2.compress), ("a.osm.gz", gzip.compress)]
)
def test_cut_xml_is_refused(osm, tmp_path, outcomes_of_cuts, name, pack):
    path = tmp_path / name
    size = path.write_bytes(pack(osm([MAIN, ([(100, 0), (100, 50)], STREET)]).read_bytes()))
    sizes = [*range(0, size, 20), size - 6, size - 1]
    errors, results = outcomes_of_cuts(path, sizes, lambda: read_streets(path, Reading()))
    assert not results and all(name in error for error in errors)


def write_pbf(path, opl, form="pbf"):
    with osmium.SimpleWriter(osmium.io.File(str(path), form)) as writer:
        osmium.apply(osmium.io.Reader(osmium.io.FileBuffer(opl.encode(), "opl")), writer)
    return path


OPL_NODES = "".join(f"n{n} v1 x0.000{n} y0\n" for n in (1, 2, 3))


def test_a_pbf_cut_inside_a_block_or_before_its_ways_is_refused(tmp_path, outcomes_of_cuts):
    path = write_pbf(tmp_path / "a.osm.pbf", f"{OPL_NODES}w1 Thighway=road Nn1,n2,n3\n")
    starts = [found.start() - 6 for found in re.finditer(b"OSMData", path.read_bytes())]
    sizes = [0, 3, *(start + more for start in starts for more in (-1, 0, 2, 9))]
    errors, results = outcomes_of_cuts(path, sizes, lambda: read_streets(path, Reading()))
    assert not results and all(path.name in error for error in errors)
    assert "no ways at all" in errors[-3] and "ends inside a block" in errors[-2]


def test_a_pbf_that_ends_on_a_full_block_of_ways_is_whole(tmp_path):
    others = "".join(f"w{n}\n" for n in range(2, 8001))
    path = write_pbf(tmp_path / "a.pbf", f"{OPL_NODES}w1 Thighway=road Nn1,n2\n{others}")
    assert len(read_streets(path, Reading()).graph) == 2


def test_a_pbf_may_hold_its_positions_on_its_ways(tmp_path):
    opl = "w1 Thighway=road Nn1x0y0,n2x0.0009y0\n"
    path = write_pbf(tmp_path / "download", opl, "pbf,locations_on_ways=true")
    assert len(read_streets(path, Reading()).graph) == 11


@pytest.mark.parametrize("form", ["osh", "osh.pbf"])
def test_a_history_gives_its_last_state(tmp_path, form):
    opl = f"{OPL_NODES}n3 v2 x0.001 y0\nn4 v1 x0 y0.001\n"
    opl += "w1 v1 Thighway=road Nn1,n2,n4\nw1 v2 Thighway=road Nn1,n3\n"
    opl += "w2 v1 Thighway=road Nn3,n4\nw2 v2 dD\n"
    graph = read_streets(write_pbf(tmp_path / f"a.{form}", opl, form), Reading()).graph
    assert len(graph) == 11 and graph.lng_deg.max() == pytest.approx(0.001)


@pytest.mark.parametrize(
    ("tags", "is_open"),
    [
        ({"access": "private"}, False),
        ({"access": "no", "bus": "yes"}, False),
        ({"access": "private;delivery", "foot": "private"}, False),
        ({"highway": "pedestrian", "foot": "private"}, False),
        ({"access": "private", "foot": "yes"}, True),
        ({"access": "no", "bicycle": "designated"}, True),
        ({"access": "destination"}, True),
        ({"motor_vehicle": "private"}, True),
        ({"foot": "no"}, True),
    ],
)
def test_private_roads_are_left_out_unless_asked_for(osm, tags, is_open):
    driveway = ([(0, 0), (0, 50)], {"highway": "service", "service": "driveway"})
    path = osm([MAIN, ([(100, 0), (100, 50)], STREET | tags), driveway])
    source, every = (read_streets(path, Reading(private_roads=asked)) for asked in (False, True))
    told = [] if is_open else ["skipped 1 (private roads, which --private-roads takes): way 2"]
    assert (len(source.graph), source.skipped.lines()) == (16 if is_open else 11, told)
    assert len(every.graph) == 16 and not every.skipped


def test_a_map_of_private_roads_names_the_flag(osm):
    with pytest.raises(CitynavError, match=r"open to the public.*--private-roads"):
        read_streets(osm([(MAIN[0], STREET | {"access": "private"})]), Reading())


def test_a_file_beyond_a_limit_is_refused(osm, imported, tmp_path, monkeypatch):
    path = osm([MAIN])
    nodes, limit = len(read_streets(path, Reading()).graph), "citynav.importers.osm.streets"
    monkeypatch.setattr(f"{limit}.MAX_UNCUT_NODES", nodes)
    read_streets(path, Reading())
    monkeypatch.setattr(f"{limit}.MAX_UNCUT_NODES", nodes - 1)
    with pytest.raises(CitynavError, match=f"streets for more than the {nodes - 1} nodes"):
        imported(path)
    monkeypatch.setattr(f"{limit}.MAX_UNCUT_NODES", 1)
    monkeypatch.delattr(f"{limit}._ways")  # the file's own nodes are counted before that
    with pytest.raises(CitynavError, match="streets for more than the 1 nodes"):
        imported(path)
    os.truncate(path, MAX_FILE_BYTES + 1)
    (tmp_path / "unread.bag").touch()
    for arguments in [(path,), (tmp_path / "unread.bag", path)]:
        with pytest.raises(CitynavError, match=r"town\.osm is larger than the 1 GB"):
            imported(*arguments)


def test_real_streets_keep_clear_of_real_walls(real_data, imported):
    city = imported(real_data / "osm" / "london_st_georges.osm")
    views = city.views(np.arange(len(city.graph)), city.graph.heading_deg)
    assert len(city.graph) > 200 and np.median(views.std(axis=(1, 2, 3))) > 30


def test_each_link_takes_its_ways_name_and_no_node_moves(osm):
    lines = [[(0, 0), (42, 0)], [(42, 0), (100, 0)], [(100, 0), (100, 30)]]
    plain = read_streets(osm([(line, STREET) for line in lines]), Reading()).graph
    tags = [STREET | {"name": "Elm"}, STREET | {"name": "Oak"}, STREET]
    graph = read_streets(osm(list(zip(lines, tags, strict=True))), Reading()).graph
    x_m, y_m = FRAME.to_xy_m(graph.lat_deg, graph.lng_deg)[graph.edges].mean(axis=1).T
    expected = np.where(y_m > 1, "", np.where(x_m < 42, "Elm", "Oak"))
    assert graph.street_name.tolist() == expected.tolist() and plain.street_name is None
    assert graph.ids.tolist() == plain.ids.tolist() and (graph.xy_m == plain.xy_m).all()
