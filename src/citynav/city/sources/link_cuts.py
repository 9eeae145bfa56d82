"""Signs that a table of links was cut short, which its rows alone would not show."""

from itertools import groupby

import numpy as np

from citynav.city.graph import StreetGraph

_TOO_UNLIKELY = 0.01
_TWO_WAY_SHARE = 0.9

Links = list[tuple[int, int]]  # nodes' rows, in the table's order


def lost_rows(graph: StreetGraph, links: Links) -> str | None:
    """Why the table seems to have lost its last rows, and what to do if it has not."""
    return _unlinked_nodes(graph) or _lost_reverses(graph, links)


def ends_inside_an_id(graph: StreetGraph, links: Links) -> bool:
    """Of a table with no last line break: `n12` cut to `n1` still names a node, but a far one."""
    *others_m, last_m = np.linalg.norm(np.subtract(*graph.xy_m[np.transpose(links)]), axis=1)
    start, end = links[-1]
    is_odd = start == end or last_m > 2 * max(others_m, default=np.inf)
    return bool(is_odd and np.char.startswith(graph.ids, graph.ids[end]).sum() > 1)


def _unlinked_nodes(graph: StreetGraph) -> str | None:
    """A few nodes may stand alone, but not most, nor more in a row at the end than chance gives."""
    advice = "; if they have none, remove those nodes"
    linked = np.flatnonzero(graph.degree)
    if len(graph) > 1 and 2 * len(linked) < len(graph):
        return f"{len(graph) - len(linked):,} of {len(graph):,} nodes have no link{advice}"
    before = linked.max(initial=0) + 1
    tail, alone_share = len(graph) - before, (before - len(linked) + 1) / (before + 2)
    if tail > 1 and alone_share**tail < _TOO_UNLIKELY:
        return f"the last {tail:,} nodes, from {graph.ids[before]} on, have no link{advice}"
    return None


def _lost_reverses(graph: StreetGraph, links: Links) -> str | None:
    """Where each node in turn lists its neighbours, one that is only ever named lost its turn."""
    turns = [start for start, _ in groupby(start for start, _ in links)]
    starts, listed = set(turns), set(links)
    finished = set(turns[:-1])
    returned = [(end, start) in listed for start, end in listed if end in finished]
    if len(turns) > len(starts) or not returned or np.mean(returned) < _TWO_WAY_SHARE:
        return None
    only_named = {end for _, end in links} - starts
    if only_named and (len(graph) - 1 not in starts or len(only_named) > returned.count(False)):
        return (
            f"it lists links both ways, but none from node {graph.ids[min(only_named)]};"
            " if it is whole, add the links back from that node"
        )
    return None
