import os

import pytest

from citynav.city.tables import MAX_TABLE_BYTES
from citynav.errors import CitynavError
from citynav.importers.nodes_links import read_graph

NODES = "-a,10,40.5,-73.5\nb,-20,40.5001,-73.5\n007,30,40.5002,-73.5\nalone,0,40.6,-73.5\n"
LINKS = "-a,0,b\nb,180,-a\n007,180,b\nb,0,b\n"


def read(folder, nodes=NODES, links=LINKS):
    (folder / "nodes.txt").write_bytes(nodes if isinstance(nodes, bytes) else nodes.encode())
    (folder / "links.txt").write_bytes(links.encode())
    graph = read_graph(folder)
    columns = (graph.ids, graph.heading_deg, graph.lat_deg, graph.lng_deg, graph.edges)
    return [column.tolist() for column in columns]


EXPECTED = [
    ["-a", "b", "007", "alone"],
    [10, 340, 30, 0],
    [40.5, 40.5001, 40.5002, 40.6],
    [-73.5] * 4,
    [[0, 1], [1, 2]],
]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",-", ",\N{MINUS SIGN}").replace("\N{MINUS SIGN}a", "-a"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", " , "),
        lambda text: text.replace(",", " "),
        lambda text: text.replace("\n", ",\n\n,,,\n"),
        lambda text: "Streets of 2024\n\n" + text.rstrip(),
        lambda text: "\n".join('"' + row.replace(",", '","') + '"' for row in text.split()),
    ],
)
def test_files_as_people_save_them_give_one_graph(tmp_path, resave):
    assert read(tmp_path, resave(NODES), resave(LINKS)) == EXPECTED


def test_a_header_sets_the_order_of_the_columns(tmp_path):
    rows = [row.split(",") for row in NODES.split()]
    nodes = "ID,Lat,Lng,heading_deg\n" + "".join(f"{i},{y},{x},{h}\n" for i, h, y, x in rows)
    assert read(tmp_path, nodes, "from,heading,to\n" + LINKS) == EXPECTED


def test_a_header_with_an_unknown_name_is_told_the_known_ones(tmp_path):
    with pytest.raises(CitynavError, match=r"no column id \(or pano_id, node, node_id\)"):
        read(tmp_path, "key,yaw_deg,lat,lng\n" + NODES)
    assert read(tmp_path, "node,yaw_deg,lat,lng\n" + NODES, "src,heading,dst\n" + LINKS) == EXPECTED


def test_file_names_may_be_in_any_case(tmp_path):
    (tmp_path / "Nodes.TXT").write_text(NODES)
    (tmp_path / "LINKS.txt").write_text(LINKS)
    assert len(read_graph(tmp_path)) == 4


@pytest.mark.parametrize(
    ("nodes", "links", "message"),
    [
        (NODES.replace("40.5,", "north,"), LINKS, r"nodes.txt, line 1: lat is 'north'"),
        (NODES.replace("40.6", "nan"), LINKS, r"line 4: lat is 'nan'"),
        (NODES.replace("40.6", "91"), LINKS, r"line 4: lat is '91', not a number from -90 to 90"),
        (NODES + "c,10,40.", LINKS, r"line 5: 3 values where id, heading, lat, lng"),
        (NODES + "b,0,1,1\n", LINKS, r"line 5: node b is listed twice"),
        (NODES, LINKS + "b,0,gone\n", r"links.txt, line 5: node gone is not in nodes.txt"),
        (NODES, "-a,north,b\n" + LINKS, r"links.txt, line 1: heading is 'north'"),
        (NODES.replace("007", '"0\n07"'), LINKS, r"line 3: id '0\\n07' holds a control character"),
        (NODES, "-a,about 0,b\n" + LINKS, r"links.txt, line 1: heading is 'about 0'"),
        (NODES, "", r"links.txt has no rows"),
        (NODES.encode("utf-16"), LINKS, r"nodes.txt is not UTF-8"),
    ],
)
def test_damage_is_named(tmp_path, nodes, links, message):
    with pytest.raises(CitynavError, match=message):
        read(tmp_path, nodes, links)


def street(count, steps=(-1, 1)):
    """Tables in which each node in turn lists the nodes that are these `steps` along."""
    nodes = "".join(f"n{n},0,{40 + n * 1e-4:.6f},-73.987654\n" for n in range(count))
    links = [(n, n + step) for n in range(count) for step in steps if 0 <= n + step < count]
    return nodes, "".join(f"n{a},0,n{b}\n" for a, b in links)


@pytest.mark.parametrize(
    ("nodes_end", "links_end", "message"),
    [
        (-27, None, r"links.txt, line 23: node n12 is not in nodes.txt"),
        (-12, None, r"nodes.txt, line 13: 3 values"),
        (None, -5, r"links.txt, line 24: 2 values"),
        (None, -3, r"links.txt, line 24: node n is not in nodes.txt"),
    ],
)
def test_a_cut_that_is_certain_is_refused(tmp_path, nodes_end, links_end, message):
    nodes, links = street(13)
    with pytest.raises(CitynavError, match=message):
        read(tmp_path, nodes[:nodes_end], links[:links_end])


@pytest.mark.parametrize(
    ("steps", "kept", "more", "count"),
    [
        ([1], 27, "", 27),  # the last nodes stand alone
        ([1], 4, "", 4),  # most do
        ([1], 29, "n29,0,n2", 30),  # a long last link, to an id that begins others
        ([-1, 1], 57, "", 29),  # a dead end that lists no way back
    ],
)
def test_sound_links_are_not_taken_for_cut(tmp_path, steps, kept, more, count):
    nodes, links = street(30, steps)
    assert len(read(tmp_path, nodes, "".join(links.splitlines(True)[:kept]) + more)[4]) == count


def test_a_round_last_number_is_not_taken_for_cut(tmp_path):
    nodes, links = street(30)
    assert read(tmp_path, nodes + "added,0,40.1,-73.9", links)[3][-1] == -73.9


@pytest.mark.parametrize(
    "above",
    ["# a, b, c\n# 1 2 3 4\n", "Survey of 2024, north part, by the depot, v2\n", '"Draft\n' * 3],
)
def test_comments_and_titles_change_no_graph(tmp_path, above):
    nodes, links = (above + text.replace("\n", "\n# seen, 2, ok\n", 1) for text in (NODES, LINKS))
    assert read(tmp_path, nodes, links) == EXPECTED


@pytest.mark.parametrize(
    ("nodes", "links", "message"),
    [
        ("id,lat,lng\na,40.5,-73.5\n", LINKS, "line 1: the header has no column heading"),
        ("id,lat,lng,alt\na,40.5,-73.5,9\n", LINKS, "no column heading"),
        ("id,alt,lat,lng\n" + NODES, LINKS, "no column heading"),
        ("heading,lat,lng\n1,40.5,-73.5\n", LINKS, "no column id"),
        ("a,40.5,-73.5\n", LINKS, "line 1: 3 values where id, heading, lat, lng"),
        (NODES, "from,heading\nb,0\n", "no column to"),
        (NODES, "from,to\n-a,b\n", "no column heading"),
        (NODES, "-a,b\n", "no rows of from, heading, to: line 1 has 2 values"),
    ],
)
def test_a_missing_column_is_named(tmp_path, nodes, links, message):
    with pytest.raises(CitynavError, match=message):
        read(tmp_path, nodes, links)


@pytest.mark.parametrize(
    ("more_nodes", "more_links"),
    [
        ("alone,0,40.1,-73.987654", ""),
        ("added,0,40.1,-73.9\n", "n3,0,added"),
        ("added,0,40.1,-73.9\n", "added,0,n1\n"),
    ],
)
def test_whole_tables_with_odd_ends_are_not_taken_for_cut(tmp_path, more_nodes, more_links):
    nodes, links = street(30)
    assert len(read(tmp_path, nodes + more_nodes, links + more_links)[0]) == 31


def test_a_table_beyond_the_limit_is_refused_unread(tmp_path):
    read(tmp_path)
    os.truncate(tmp_path / "links.txt", MAX_TABLE_BYTES + 1)
    with pytest.raises(CitynavError, match=r"links\.txt is larger than the 256 MB"):
        read_graph(tmp_path)
