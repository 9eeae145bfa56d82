"""What a city owes to the makers of its pictures."""

import csv
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from citynav.importers.assembly.passes import Visit
from citynav.importers.assembly.shots import Shots

CREDITS = "credits.csv"
_LINE_LENGTH = 120


def credit_line(shots: Shots, visits: Sequence[Visit]) -> str:
    """Those with the most pictures, as far as one line holds them."""
    rows = [row for visit in visits for rows in visit.values() for row in rows]
    counts = Counter(" ".join(credit.split()) for credit in shots.credit[rows] if credit.strip())
    credits = [credit for credit, _ in counts.most_common()]
    if len(line := "; ".join(credits)) <= _LINE_LENGTH:
        return line
    fitting = max(1, int((np.cumsum([len(each) + 2 for each in credits]) <= _LINE_LENGTH).sum()))
    others = f" and {len(credits) - fitting:,} more" if len(credits) > fitting else ""
    return f"{'; '.join(credits[:fitting])[:_LINE_LENGTH]}{others} (see {CREDITS})"


def write_credits(folder: Path, shots: Shots, ids: np.ndarray, visits: Sequence[Visit]) -> None:
    """A row for each picture that is used. `ids` are the nodes'."""
    with (folder / CREDITS).open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        table = csv.writer(file)
        table.writerow(["picture", "node", "visit", "credit"])
        table.writerows(
            [_as_text(shots.id[row]), _as_text(ids[node]), number, _as_text(shots.credit[row])]
            for number, visit in enumerate(visits, start=1)
            for node, rows in visit.items()
            for row in rows
        )


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins as a formula does."""
    cell = "".join(letter if letter.isprintable() else " " for letter in cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
