"""Findings as one HTML page that needs no other file."""

import base64
from collections.abc import Sequence

import jinja2
import yaml

from citynav.evaluation.metrics import summarise
from citynav.evaluation.report.comparison import compare
from citynav.evaluation.report.findings import Findings


def render_page(findings: Sequence[Findings], episodes: int, seed: int) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters |= {
        "base64": lambda data: base64.b64encode(data).decode(),
        "summarise": summarise,
        "yaml": lambda settings: yaml.safe_dump(
            settings.model_dump(mode="json"), sort_keys=False, allow_unicode=True
        ),
    }
    runs = list(dict.fromkeys(str(found.run.folder) for found in findings))
    return templates.get_template("page.html").render(
        runs=runs,
        findings=findings,
        comparisons=compare(findings) if len(runs) > 1 else [],
        episodes=episodes,
        seed=seed,
    )
