"""Converts what earlier releases stored into what this one reads.

Everything here works on plain dicts and imports nothing from citynav, so any package may use it.
"""

from typing import Any

# The auxiliary losses to turn off in a transfer whose frozen policy never learned from them.
NO_MESSAGE_LOSSES = dict.fromkeys(["direction_cost", "progress_cost", "hindsight_cost"], 0.0)
# The learner's settings that a run keeps when its method is replaced.
_KEPT_LEARNER_SETTINGS = (
    "unroll_steps",
    "max_lag",
    "anneal_steps",
    "extra_loss",
    "extra_loss_arguments",
    "extra_cost",
)
_IMITATION_HEADS = "heads.teacher.", "heads.survey."


def migrated_config(stored: dict[str, Any], default: dict[str, Any]) -> dict[str, Any]:
    """A run's settings in the present format. `default` holds the preset of that name."""
    config = {key: value for key, value in stored.items() if key != "roaming"}
    return _config_from_format_1(config, default) if config["format_version"] == 1 else config


def _config_from_format_1(stored: dict[str, Any], default: dict[str, Any]) -> dict[str, Any]:
    """Convert format 1's settings. They named no method, so it is inferred.

    Imitation with a pretrained encoder is `guided`. A route table stays as it was fitted, so its
    agent needs no pretraining and no goal relabelling. Any other help from the street graph is
    replaced by the shaped rewards and auxiliary losses of `default`.
    """
    config: dict[str, Any] = stored | {"format_version": 2, "method": "impala"}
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
        own = {k: v for k, v in config.get("learner", {}).items() if k in _KEPT_LEARNER_SETTINGS}
        config |= {"survey": None, "teacher": None, "learner": default["learner"] | own}
        config |= {key: default[key] for key in ("shaping", "auxiliary")}
        if config.get("transfer_from"):
            config["auxiliary"] = NO_MESSAGE_LOSSES
    return config


def migrated_checkpoint(
    tensors: dict[str, Any], metadata: dict[str, Any], method: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors and metadata of a checkpoint, for a run that now has this `method`.

    One that names no method counted the time spent on features in its seconds. If its method has
    been replaced, it loses that method's heads and optimisers. The network is always kept whole.
    """
    if "method" in metadata:
        return tensors, metadata
    progress = dict(metadata["progress"])
    for key in ("seconds", "survey_seconds"):
        progress[key] = max(progress[key] - progress.get("feature_seconds", 0), 0.0)
    if method == "impala" and any(name.startswith(_IMITATION_HEADS) for name in tensors):
        dropped = *_IMITATION_HEADS, "heads.place", "optimisers."
        tensors = {name: value for name, value in tensors.items() if not name.startswith(dropped)}
    return tensors, metadata | {"method": method, "progress": progress}


def migrated_minutes(minutes: float, metadata: dict[str, Any]) -> float:
    """A format 1 run's minutes, less the time that its checkpoint says the features took."""
    spent = metadata["progress"].get("feature_seconds", 0) / 60
    return minutes - spent if minutes > spent else minutes
