import pytest

from citynav.city.sources.nodes_links import read_graph
from citynav.errors import CitynavError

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


def test_a_header_with_unknown_names_keeps_the_usual_order(tmp_path):
    assert read(tmp_path, "key,yaw_deg,lat,lng\n" + NODES, "src,heading,dst\n" + LINKS) == EXPECTED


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
        (NODES, "", r"links.txt has no rows"),
        (NODES.encode("utf-16"), LINKS, r"nodes.txt is not UTF-8"),
    ],
)
def test_damage_is_named(tmp_path, nodes, links, message):
    with pytest.raises(CitynavError, match=message):
        read(tmp_path, nodes, links)
