"""Converting older checkpoints and ONNX metadata as they open, so that other code knows only the current format."""

import json
import math
from pathlib import Path
from typing import Any

from models.errors import UserError

FORMAT_VERSION = 6


def refuse_newer(version: int, source: str | Path) -> None:
    """Refuse a file of a later format than this release reads."""
    if version > FORMAT_VERSION:
        raise UserError(
            f"{source} has format {version}, and this multiyolo reads up to {FORMAT_VERSION}. "
            "Upgrade multiyolo to load this newer file."
        )


def migrate_checkpoint(contents: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's contents in format FORMAT_VERSION."""
    if contents["format_version"] == 1:
        training = contents.get("training")
        contents = {"extensions": {}} | contents | {"format_version": 2, "training": training and _training_2(training)}
    if contents["format_version"] == 2:
        # Its cfg means what it did: `tile` in [net] tiles every head, and a branch without `for_classes` serves all.
        training = contents.get("training")
        contents = contents | {"format_version": 3, "trained_on": "", "training": training and _training_3(training)}
    if contents["format_version"] == 3:
        training = contents["training"]
        contents = contents | {"format_version": 4, "training": training and _training_4(training)}
    if contents["format_version"] in (4, 5):
        # Format 5 only added sections and settings. A missing setting has its default.
        training = contents["training"]
        contents = contents | {"format_version": 6, "training": training and _training_6(training)}
    return contents


def migrate_onnx_metadata(metadata: dict[str, str]) -> dict[str, str]:
    """Return an export's metadata in format FORMAT_VERSION. Formats 1 and 2 do not state their version."""
    if "format_version" not in metadata:
        metadata = _metadata_3(_metadata_2(metadata))
    return metadata  # Formats 4 and 6 changed only the training state, and format 5 added kinds of head.


def _metadata_2(metadata: dict[str, str]) -> dict[str, str]:
    """Add the keys that the first exports lack. Those held [yolo] and [classify] heads only."""
    if "kinds" not in metadata:
        tasks, classifiers = json.loads(metadata["class_names"]), json.loads(metadata["classifiers"])
        voting = json.loads(metadata.get("voting", "[]"))
        kinds = {task: "classify" if task in classifiers else "yolo" for task in tasks}
        options = {task: {} if task in classifiers else {"voting": task in voting} for task in tasks}
        metadata = metadata | {"kinds": json.dumps(kinds), "options": json.dumps(options)}
    return {"riders": "{}"} | metadata


def _metadata_3(metadata: dict[str, str]) -> dict[str, str]:
    """Give each task the model's one `tile`, and each instance branch the `classes` of its field's metadata, or all."""
    keys = ("preprocessing", "class_names", "classifiers", "riders")
    preprocessing, tasks, classifiers, branches = (json.loads(metadata[key]) for key in keys)
    tiling = {"tile": preprocessing.pop("tile", 0), "size": preprocessing["size"]}
    preprocessing["tilings"] = {task: tiling for task in tasks if tiling["tile"] and task not in classifiers}
    for by_field in branches.values():
        for options in by_field.values():
            options["classes"] = next((value["classes"] for value in options.values() if isinstance(value, dict)), [])
    return metadata | {
        "format_version": "3",
        "preprocessing": json.dumps(preprocessing),
        "riders": json.dumps(branches),
        "trained_on": json.dumps(""),
    }


def _training_2(state: dict[str, Any]) -> dict[str, Any]:
    """Convert the training state of format 1, which may lack any later key. A missing setting takes its default."""
    progress = state["progress"]
    # The first runs held out other images than the current split does, so their image list cannot be followed.
    has_current_split = not state.get("is_from_first_release", True)
    # Without sums of single loss terms, the unfinished epoch's means start again.
    sums = progress.get("term_sums", {})
    if sums:
        sums = {f"{task}/loss": total for task, total in zip(state["tasks"], progress["loss_sums"], strict=True)} | sums
    return {
        "data": state["data"],
        "background": state.get("background", []),
        "tasks": state["tasks"],
        "images": state["images"],
        "image_list": state.get("roster") if has_current_split else None,
        "sizes": state.get("sizes"),
        "settings": state["settings"],
        "pretrained": state["pretrained"],
        "launches": [{"callbacks": []} | launch for launch in state.get("launches", [])],
        "learner": {"loss": {}, "balancer": {}} | state["learner"],
        "progress": {
            "step": progress["step"],
            "history": progress["history"],
            "best_score": -math.inf if math.isnan(progress["best_score"]) else progress["best_score"],
            "best_epoch": progress["best_epoch"],
            "loss_sums": sums,
            "sums_from": 0 if sums else progress["step"],
        },
    }


def _training_3(state: dict[str, Any]) -> dict[str, Any]:
    """Convert the training state of format 2. The run goes on training the layers that it trained, kept or not."""
    step_counts = {"steps": 0, "clipped": 0, "skipped": 0}
    return state | {"frozen": [], "learner": state["learner"] | {"step_counts": step_counts}}


def _training_4(state: dict[str, Any]) -> dict[str, Any]:
    """Convert the training state of format 3, which has no teachers. Each image gains an empty list of taught tasks."""
    entries = (entry.split(";", 2) for entry in (state["image_list"] or "").split("/"))
    image_list = state["image_list"] and "/".join(";".join([*tasks, "", name]) for *tasks, name in entries)
    unlabelled = {"arguments": [], "left_out": "", "held_out": ""}
    return state | {"teachers": [], "unlabelled": unlabelled, "image_list": image_list}


def _training_6(state: dict[str, Any]) -> dict[str, Any]:
    """Convert the training state of format 5, which has no diagnosis. It trained as if these two factors were 1."""
    settings = state["settings"] | {"classify_gain": 1.0, "keypoint_lr_factor": 1.0}
    return state | {"settings": settings, "learner": state["learner"] | {"diagnosis": None}}
