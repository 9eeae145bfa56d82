"""The settings and checkpoints of runs that earlier releases stored, as today's code reads them."""

from typing import Any

from citynav.agents.weights import Weights
from citynav.learning.auxiliary import NO_MESSAGE_LOSSES

Layer = dict[str, Any]

# Of the learner's settings, those that do not belong to a method.
_KEPT = (
    "unroll_steps",
    "max_lag",
    "anneal_steps",
    "extra_loss",
    "extra_loss_arguments",
    "extra_cost",
)
_GONE = "heads.teacher.", "heads.survey.", "heads.place", "optimisers."


def migrated_config(stored: Layer, default: Layer) -> Layer:
    """`default` is the preset of that name. An agent that roamed now moves on the graph's nodes."""
    config = {key: value for key, value in stored.items() if key != "roaming"}
    return _from_format_1(config, default) if config["format_version"] == 1 else config


def _from_format_1(stored: Layer, default: Layer) -> Layer:
    """It named no method.

    Imitation behind a pretrained encoder is `guided`. A route table stays as it was fitted, and
    its agent has no use for a survey or a drill. Any other help from the street graph is replaced
    by the shaped rewards and auxiliary losses of `default`.
    """
    config: Layer = stored | {"format_version": 2, "method": "impala"}
    if config.pop("agent", None) == "mapped":
        return config | {"method": "mapped"}
    survey, teacher = (config.get(key) is not None for key in ("survey", "teacher"))
    network = config.get("network", {})
    is_pretrained = network.get("encoder") in ("resnet18", "dinov2") and network.get("vision", True)
    if teacher and is_pretrained:
        config["method"] = "guided"
        if network.get("route_table"):
            config |= {"survey": None, "teacher": config["teacher"] | {"drill_cost": 0.0}}
    elif survey or teacher:
        own = {k: v for k, v in config.get("learner", {}).items() if k in _KEPT}
        config |= {"survey": None, "teacher": None, "learner": default["learner"] | own}
        config |= {key: default[key] for key in ("shaping", "auxiliary")}
        if config.get("transfer_from"):
            config["auxiliary"] = NO_MESSAGE_LOSSES
    return config


def migrated_checkpoint(stored: Weights, method: str) -> Weights:
    """From one that names no method, for a run that now has this one. The network is whole.

    Its seconds included the features'. It loses the training state of a method that has gone.
    """
    if "method" in stored.metadata:
        return stored
    progress = dict(stored.metadata["progress"])
    for key in ("seconds", "survey_seconds"):
        progress[key] = max(progress[key] - progress.get("feature_seconds", 0), 0.0)
    tensors = stored.tensors
    if method == "impala" and (stored.under("heads.teacher.") or stored.under("heads.survey.")):
        tensors = {name: value for name, value in tensors.items() if not name.startswith(_GONE)}
    return Weights(tensors, stored.metadata | {"method": method, "progress": progress})


def migrated_minutes(minutes: float, checkpoint: Weights) -> float:
    """Those of format 1 included the features'."""
    spent = checkpoint.metadata["progress"].get("feature_seconds", 0) / 60
    return minutes - spent if minutes > spent else minutes
