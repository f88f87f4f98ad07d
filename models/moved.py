"""The import paths of release 0.1.0 that the tree no longer has, and the finder that keeps them working."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# "multiyolo." in an installed copy, and empty in a checkout.
PREFIX = __name__.removesuffix("models.moved")

# An old module is either a new one, or has names in several. `old=new` is a name that changed.
MOVED: dict[str, str | dict[str, str]] = {
    "models.anatomy": "models.part_costs",
    "models.assembly": {"models.surgery.cfg_builder": "Assembly=CfgBuilder"},
    "models.backbone": "models.layers.backbone.spec",
    "models.batch_norm": "models.layers.convolution.batch_norm",
    "models.cfg": {
        "models.cfg.section": "MAX_LAYERS MAX_INTEGER BUNDLED_CFGS Section find_cfg read_cfg parse_cfg format_cfg"
    },
    "models.checkpoint": "models.weights.checkpoint",
    "models.darknet": {"models.heads.anchor.layer": "OBJECT_PRIOR"},
    "models.description": {"models.class_names": "class_key"},
    "models.export": {
        "models.weights.onnx_export": "OPSET export_onnx",
        "models.weights.darknet_export": "darknet_paths export_darknet",
    },
    "models.graph": {
        "models.cfg.graph": "MAX_PARAMETERS MAX_SIDE MAX_MAP_VALUES IMAGE Node Graph",
        "models.cfg.task_names": "DEFAULT_TASK check_task_name choose_tasks",
        "utils.released": "OUTPUT_KINDS REFERENCE_KEYS",
    },
    "models.keys": "models.cfg.keys",
    "models.layers": {
        "models.layers.activations": "ACTIVATIONS",
        "models.layers.backbone.layer": "Backbone",
        "models.layers.convolution.layer": "Convolution",
        "models.layers.joining.layer": "Route Shortcut Gate",
        "models.layers.pooling.layer": "MaxPool",
        "models.layers.resampling.layer": "Upsample Reorg",
        "models.heads.classify.layer": "Classify",
        "utils.released": "MODULES",
    },
    "models.loading": "models.weights.loading",
    "models.locating": "models.weights.model_files",
    "models.shapes": {
        "models.cfg.shapes": "Shape Layout",
        "models.heads.anchor.spec": "anchor_mask",
        "models.layers.activations": "ACTIVATIONS",
        "utils.released": "LAYOUTS class_count output_filters",
    },
    "models.surgery": {
        "models.surgery.adding": "Head arrange_heads",
        "models.surgery.extracting": "extract_tasks rename_tasks",
        "models.surgery.merging": "merge_models",
    },
    "models.transfer": "models.surgery.transfer",
    "models.weights": {"models.weights.darknet_weights": "load_darknet_weights write_darknet_weights"},
    "models.yolo_layer": "models.heads.anchor.layer",
    "models.zoo": "models.weights.zoo",
    "utils.cli": {
        "utils.console": "USER_ERROR INTERRUPTED start_log",
        "utils.folders": "make_output_folder safe_filename",
    },
    "utils.datasets.attributes": {
        "utils.datasets.formats.attribute_table": "read_attribute_table",
        "utils.datasets.formats.tables": "TABLE_SUFFIXES Table read_table",
        "utils.datasets.formats.class_folders": "read_class_folders",
    },
    "utils.datasets.augment": {
        "utils.datasets.augmentation": "MIN_VISIBLE MIN_SIDE Augmentation",
        "utils.released": "augment",
    },
    "utils.datasets.catalogue": {"utils.datasets.holding_out": "HELD_OUT_SHARE"},
    "utils.datasets.layouts": {"utils.datasets.naming": "split_word"},
    "utils.datasets.coco": "utils.datasets.formats.coco",
    "utils.datasets.paths": {"utils.folders": "walk_files"},
    "utils.datasets.sources": "utils.datasets.formats.readers",
    "utils.datasets.voc": {
        "utils.datasets.formats.voc": "read_voc read_annotation parse_xml",
        "utils.datasets.formats.documents": "MAX_ENTITIES MAX_ENTITY_LENGTH",
        "utils.released": "find_xml",
    },
    "utils.datasets.yolo": {
        "utils.datasets.formats.yolo": "MAX_FRACTION MAX_CLASSES read_yolo parse_labels",
        "utils.released": "find_label_file",
    },
    "utils.evaluation.diagram": "models.cfg.diagram",
    "utils.evaluation.plots": {"models.charts": "COLOURS MAX_LEGEND add_legend name_ticks show_names save"},
    "utils.evaluation.quantisation": "utils.int8_export",
    "utils.evaluation.scoring": {
        "utils.evaluation.class_matching": "Source find_sources",
        "utils.evaluation.score_files": "write_scores coco_results_name write_coco_results",
        "utils.released": "evaluate",
    },
    "utils.evaluation.sheets": "utils.evaluation.contact_sheets",
    "utils.evaluation.validation": {"utils.released": "predict_samples truth_rows"},
    "utils.fonts": "models.fonts",
    "utils.geometry": {"models.boxes": "box_areas pairwise_iou"},
    "utils.inference.backend": {"models.heads.answers": "MAX_CANDIDATES Thresholds"},
    "utils.inference.capture": {"utils.inference.decoders": "MAX_FAILED_READS"},
    "utils.inference.choosing": "utils.inference.backend_choice",
    "utils.inference.completion": "utils.datasets.completion",
    "utils.inference.selection": {"utils.released": "select select_boxes"},
    "utils.inference.torch_backend": {"utils.released": "select_boxes=select_batch"},
    "utils.inference.voting": {
        "models.heads.boxes.decode": "MIN_VOTER_LOGIT FADE_IN sigmoid",
        "utils.released": "vote",
    },
    "utils.inference.writers": {"utils.yolo_text": "format_yolo"},
    "utils.training.anchors": {
        "models.heads.anchor.fitting": "WORTH_REFITTING anchors_of anchor_fit fit_anchors anchor_edits",
        "utils.datasets.summary": "box_sizes",
    },
    "utils.training.binding": "utils.training.head_plan",
    "utils.training.familiarity": "utils.training.starting_rates",
    "utils.training.iou": "models.heads.iou",
    "utils.training.loop": {"utils.training.builders": "build_learner build_sampler build_batches default_workers"},
    "utils.training.loss": {"models.heads.boxes.loss": "product_logit"},
    "utils.training.matching": {
        "models.heads.boxes.matching": "IGNORE_OVERLAP Matches",
        "models.heads.boxes.rules": "ANCHOR_IOU",
    },
}


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(PREFIX) or name.removeprefix(PREFIX) not in MOVED:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec is None or spec.loader is None:
            return ModuleSpec(name, self)
        spec.loader.create_module = self.create_module  # type: ignore[method-assign]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = ModuleType(spec.name)
        if isinstance(homes := MOVED[spec.name.removeprefix(PREFIX)], dict):
            vars(module)["__getattr__"] = partial(_look_up, module, homes)
        return module

    def exec_module(self, module: ModuleType) -> None:
        if isinstance(home := MOVED[module.__name__.removeprefix(PREFIX)], str):
            sys.modules[module.__name__] = import_module(PREFIX + home)


def _look_up(module: ModuleType, homes: dict[str, str], name: str) -> Any:
    places = {
        word.partition("=")[0]: (PREFIX + home, word.rpartition("=")[2])
        for home, words in homes.items()
        for word in words.split()
    }
    if name == "__all__":
        return [*(own for own in vars(module) if not own.startswith("_")), *places]
    if name not in places:
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
    return getattr(import_module(places[name][0]), places[name][1])


def keep_old_paths() -> None:
    if not any(isinstance(finder, _OldPaths) for finder in sys.meta_path):
        sys.meta_path.insert(0, _OldPaths())
