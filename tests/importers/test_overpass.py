"""One small map, as Overpass and other tools write it."""

import gzip
import json
import lzma

import pytest

from citynav.errors import CitynavError
from citynav.importers.kinds import OSM, kind_of
from citynav.importers.osm.buildings import read_buildings
from citynav.importers.osm.streets import read_streets
from citynav.importers.source import Reading, Skipped

# Two streets of 100 m that meet, and a building of 20 by 20 m in two ways.
PLACES = {1: (0, 0), 2: (0, 0.0009), 3: (0.0009, 0.0009)}
PLACES |= {4: (0.0002, 0), 5: (0.0002, 0.00018), 6: (0.00038, 0.00018), 7: (0.00038, 0)}
STREETS, WALLS = {1: [1, 2], 2: [2, 3]}, {3: [4, 5, 6], 4: [6, 7, 4]}
ROAD, HOUSE = '<tag k="highway" v="road"/>', {"type": "multipolygon", "building": "yes"}
AT = {n: f'lat="{lat}" lon="{lng}"' for n, (lat, lng) in PLACES.items()}
NODES = "".join(f'<node id="{n}" {at}/>' for n, at in AT.items())
BY_ID, GEOM, NO_IDS = '<nd ref="{n}"/>', '<nd ref="{n}" {at}/>', "<nd {at}/>"


def line(refs, nd):
    return "".join(nd.format(n=n, at=AT[n]) for n in refs)


def ways(lines, nd=BY_ID, more=""):
    return "".join(f'<way id="{n}">{line(refs, nd)}{more}</way>' for n, refs in lines.items())


def house(nd=""):
    members = (f'<member type="way" ref="{n}">{line(r, nd)}</member>' for n, r in WALLS.items())
    tags = (f'<tag k="{k}" v="{v}"/>' for k, v in HOUSE.items())
    return f'<relation id="1">{"".join([*members, *tags])}</relation>'


def xml(*parts):
    top = '<?xml version="1.0"?>\n<osm version="0.6"><note>ODbL</note><meta osm_base=""/>'
    return f"{top}{''.join(parts)}</osm>".encode()


def geometry(refs):
    return [{"lat": PLACES[n][0], "lon": PLACES[n][1]} for n in refs]


def as_json(**more):
    members = [{"type": "way", "ref": n, "geometry": geometry(refs)} for n, refs in WALLS.items()]
    way = {"type": "way", "tags": {"highway": "road"}}
    elements = [way | {"id": n, "nodes": r, "geometry": geometry(r)} for n, r in STREETS.items()]
    elements.append({"type": "relation", "id": 1, "members": members, "tags": HOUSE})
    return json.dumps({"elements": elements} | more).encode()


BODY = ways(STREETS, more=ROAD) + ways(WALLS) + house()
PLAIN = xml(NODES, BODY)
BOUNDS, CENTER = '<bounds minlat="0" minlon="0" maxlat="1" maxlon="1"/>', f"<center {AT[1]}/>"
TIMEOUT = "runtime error: Query timed out after 9 seconds."
WHOLE = {
    "geom.osm": xml(ways(STREETS, GEOM, BOUNDS + ROAD), house(NO_IDS)),
    "tags_geom.osm": xml(ways(STREETS, NO_IDS, ROAD), ways(WALLS), house(NO_IDS)),
    "ways_first.osm": xml(BODY, NODES, ways(STREETS)),
    "center.osm": xml(ways(STREETS, "", CENTER + ROAD), ways(STREETS | WALLS), house(), NODES),
    "twice.osm": xml(NODES, BODY, NODES, BODY),
    "remark.osm": xml(NODES, BODY, "<remark>runtime remark: Timeout is 9.</remark>"),
    "hidden.osm": xml(
        NODES, BODY, f'<way id="9" visible="false">{line([1, 3], BY_ID)}{ROAD}</way>'
    ),
    "interpreter": as_json(),
    "export.json": as_json(),
    "map": PLAIN,
    "map (1).XML": PLAIN,
    "packed.osm": gzip.compress(PLAIN),
    "unpacked.OSM.GZ": PLAIN,
    "a.osm.xz": lzma.compress(PLAIN),
    "wide.txt": PLAIN.decode().encode("utf-16"),
}


@pytest.mark.parametrize("name", WHOLE)
def test_each_form_gives_the_streets_and_the_building(tmp_path, name):
    (path := tmp_path / name).write_bytes(WHOLE[name])
    source = read_streets(path, Reading())
    assert kind_of(path) is OSM and not source.skipped
    assert (len(source.graph), len(source.graph.edges)) == (21, 20)
    (building,) = read_buildings(path, source.graph, Skipped())
    assert building.outline.area == pytest.approx(400, rel=0.02)


@pytest.mark.parametrize("outside", ['<nd ref="9"/>', "<nd/>"])
def test_a_way_clipped_to_a_box_breaks_where_it_leaves_it(tmp_path, outside):
    clipped = line([1, 2], GEOM) + outside + line([4, 7], GEOM) + outside
    (path := tmp_path / "a.osm").write_bytes(xml(f'<way id="1">{clipped}{ROAD}</way>'))
    source = read_streets(path, Reading())
    assert len(source.graph) == 14 and source.graph.piece.max() == 1
    assert list(source.skipped.values()) == [["way 1"]]


def test_positions_are_rounded_as_in_a_pbf(tmp_path):
    data = PLAIN.replace(b'lat="0.0009"', b'lat="0.00090005"')
    (path := tmp_path / "a.osm").write_bytes(data)
    assert read_streets(path, Reading()).graph.lat_deg.max() == pytest.approx(0.0009001, abs=1e-10)


PAGE = "<!DOCTYPE html><html><title>OSM3S Response</title><p><b>Error</b>: too busy<br></html>"
REFUSED = [
    (xml(NODES, BODY, f"<remark> {TIMEOUT} </remark>"), f'incomplete.*"{TIMEOUT}"'),
    (xml(f"<remark>{TIMEOUT}</remark>"), TIMEOUT),
    (as_json(remark=TIMEOUT), TIMEOUT),
    (xml(NODES, BODY, "<error>out of memory</error>"), "out of memory"),
    (PAGE.encode(), 'web page.*"Error : too busy"'),
    (b"You requested too many nodes.\n", "not a map.*too many nodes"),
    (xml(ways(STREETS, "", CENTER + ROAD)), "no streets with positions.*out geom"),
    (xml(BODY), "no streets with positions"),
    (xml(NODES, ways(STREETS)), "its ways have no tags"),
    (xml(NODES), "no ways at all"),
    (f"<osmChange><create>{NODES}{BODY}</create></osmChange>".encode(), "lists edits"),
    (xml(f"<action><new>{BODY}</new></action>"), "lists edits"),
    (b'{"generator": "overpass-turbo", "features": []}', "is GeoJSON"),
    (b'<!DOCTYPE osm [<!ENTITY a "b">]><osm/>', "interpreter"),
    (as_json()[:-9], "is damaged"),
    (b"", "is empty"),
]


@pytest.mark.parametrize(("data", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_a_reply_that_is_no_whole_map_is_refused_with_its_cause(tmp_path, data, cause):
    (path := tmp_path / "interpreter").write_bytes(data)
    with pytest.raises(CitynavError, match=cause) as refusal:
        read_streets(path, Reading())
    assert kind_of(path) is OSM and "\n" not in str(refusal.value)


def test_json_beyond_its_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("citynav.importers.osm.file.MAX_JSON_BYTES", 99)
    (path := tmp_path / "a.json").write_bytes(as_json())
    with pytest.raises(CitynavError, match="allowed of JSON"):
        read_streets(path, Reading())
