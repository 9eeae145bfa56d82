"""Making a city of an invented town."""

from os import PathLike

from citynav.city import arguments
from citynav.city.build import build_invented_city
from citynav.city.store import City
from citynav.city.town import generate_town
from citynav.files import require_unused


def generate_city(
    out: str | PathLike[str],
    *,
    nodes: int = 1000,
    seed: int = 0,
    day: int = 0,
    view_size_px: int | None = None,
    view_field_deg: float | None = None,
    view_size: int | None = None,
    view_field: float | None = None,
) -> City:
    """Invent an irregular town with a river, as `citynav city generate` does, and open it.

    Args:
        out: The city's folder, which must be new or empty. It appears only once it is whole.
        nodes: How many panoramas, about 10 m apart: from 100 to 100,000.
        seed: Decides the streets and the buildings.
        day: Render the same streets on another day: 1 is sunny, 2 overcast, 3 dusk, 4 night, 5
            sunny again, and so on.
        view_size_px: Store panoramas fine enough for views of this side, from 32 to 224. The
            default is 84. A run still chooses its own view, with the setting `view.size_px`.
        view_field_deg: The field of those views, from 20 to 120. The default is 60, and every
            city holds views of up to 67.5.
        view_size: Another name for `view_size_px`.
        view_field: Another name for `view_field_deg`.

    Raises:
        CitynavError: In one line, if a value is wrong or `out` is in use.
    """
    folder = arguments.path("out", out)
    nodes = arguments.whole_number("nodes", nodes, 100, 100_000)
    seed = arguments.whole_number("seed", seed, 0, 2**63 - 1)
    day = arguments.whole_number("day", day, 0)
    band = arguments.band(view_size_px, view_field_deg, view_size, view_field)
    require_unused(folder)
    graph, river = generate_town(nodes, seed)
    return build_invented_city(folder, graph, seed, river, day, band)
