"""`citynav export`."""

import logging
from importlib.util import find_spec
from pathlib import Path

import click
import numpy as np

from citynav.cli.options import PATH, trust_option
from citynav.errors import CitynavError
from citynav.files import replace_file


@click.command(short_help="Write a run's agent as ONNX.")
@click.argument("run_folder", metavar="RUN", type=PATH)
@click.option("--out", type=PATH, help="A new file; by default RUN/agent.onnx, which is replaced.")
@click.option("--city", type=PATH, help="The city, if it has moved or the run knows several.")
@trust_option
def export(run_folder: Path, out: Path | None, city: Path | None) -> None:
    """Write one step of RUN's agent as ONNX, with its recurrent state as input and output."""
    if not find_spec("onnxscript"):
        raise CitynavError("onnxscript is missing: install the extra `export`")
    if out and out.exists():
        raise CitynavError(f"{out} already exists: choose another name")
    import torch

    from citynav.agents.export import to_onnx
    from citynav.envs.goals import landmarks_xy_m
    from citynav.evaluation.subjects import one_trained_agent
    from citynav.learning.run import open_run

    if torch.__version__ < "2.9":  # which compares as a version
        raise CitynavError(
            "exporting needs PyTorch 2.9 or later: copy the run to a machine with it"
        )
    run, pathway, metadata = open_run(run_folder), -1, {}
    if run.weights.is_mapped:
        raise CitynavError(f"{run_folder} holds the mapped agent, which is no network to export")
    if city or not run.weights.board:
        agent = one_trained_agent(run, torch.device("cpu"), city)
        task, pathway = agent.task, agent.pathway
        metadata = task.model_dump(include={"goal_code", "landmark_alpha_per_m", "goal_radius_m"})
        metadata["field_of_view_deg"] = run.config.view.field_of_view_deg
        if task.goal_code == "landmarks":
            places = agent.city.graph.frame.to_lat_lng(landmarks_xy_m(agent.city, task))
            metadata["landmarks"] = np.column_stack(places).tolist()
    out = out or run_folder / "agent.onnx"
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    replace_file(out, to_onnx(run.weights.build_network(), pathway, metadata))
    click.echo(out)
