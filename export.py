"""Write a model as ONNX, or one of its tasks as a stock Darknet cfg and weights."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from models.errors import UserError
from models.files import refuse_existing
from utils.cli import add_class_flags, add_model_flags, add_threshold_flags, run_command
from utils.folders import make_output_folder

NMS_FLAGS = ("conf_thres", "iou_thres", "max_detections", "classes", "thresholds")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser)
    about = "the format to write (default: onnx, unless --out is a .cfg or .weights)"
    parser.add_argument("--format", choices=("onnx", "darknet"), help=about)
    parser.add_argument(
        "--tasks", nargs="+", metavar="TASK", help="export only the heads of these tasks (default: all)"
    )
    parser.add_argument("--boxes-only", action="store_true", help="leave out the instance branches of every head")
    about = "the side in pixels of the tiles that the exported heads run on; 0 is off (default: as trained)"
    parser.add_argument("--tile", type=int, metavar="PIXELS", help=about)
    parser.add_argument("--int8", action="store_true", help="quantise to int8 on --data, and report the AP lost")
    parser.add_argument("--data", nargs="+", help="the datasets that calibrate and score --int8, as for train.py")
    parser.add_argument("--nms", action="store_true", help="put resizing and NMS in the file: an image in, boxes out")
    nms = parser.add_argument_group("for --nms")
    add_threshold_flags(nms, score=0.25)
    add_class_flags(nms)
    about = "take a batch of images of one size, as an export without --nms always does"
    nms.add_argument("--batch", action="store_true", help=about)
    parser.set_defaults(**dict.fromkeys(NMS_FLAGS))
    about = "the file or folder to write (default: a new folder in runs/)"
    parser.add_argument("--out", type=Path, metavar="FILE", help=about)
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    return build_parser().parse_args(argv)


def export(arguments: argparse.Namespace) -> None:
    suffix = arguments.out.suffix.lower() if arguments.out else ""
    is_darknet = arguments.format == "darknet" or (not arguments.format and suffix in (".cfg", ".weights"))
    if arguments.int8 != bool(arguments.data) or (arguments.int8 and is_darknet):
        raise UserError("--int8 and --data go together, and with ONNX: the data calibrates the quantisation.")
    limits = {flag: value for flag in NMS_FLAGS if (value := getattr(arguments, flag)) is not None}
    if (arguments.nms or arguments.batch) and is_darknet:
        raise UserError("--nms and --batch are for ONNX.")
    if limits and not arguments.nms:
        flag = next(iter(limits)).replace("_", "-")
        raise UserError(f"--{flag} needs --nms. Without it, decoding is left to the caller.")

    from models.surgery.extracting import extract_tasks, retile
    from models.weights.darknet_export import darknet_paths, export_darknet
    from models.weights.loading import load_model
    from models.weights.onnx_export import export_onnx
    from utils.nms_export import prepare_nms

    model = load_model(arguments.weights, arguments.cfg, arguments.names)
    if arguments.boxes_only:
        model = extract_tasks(model, model.tasks, with_branches=False)
    if arguments.tile is not None:
        model = retile(model, arguments.tile)
    tasks = model.graph.check_tasks(arguments.tasks)
    if is_darknet and len(tasks) > 1:
        raise UserError(f"A Darknet model has one task. Choose with --tasks, from: {', '.join(tasks)}.")
    add_nms = prepare_nms(model.description, tasks, **limits, batch=arguments.batch) if arguments.nms else None
    path = arguments.out
    if suffix not in ((".cfg", ".weights") if is_darknet else (".onnx",)):
        path = make_output_folder(path, "export") / ("model.cfg" if is_darknet else "model.onnx")
    paths = darknet_paths(path) if is_darknet else [path]
    refuse_existing(*paths)
    with TemporaryDirectory() as scratch:
        network = Path(scratch, "network.onnx") if add_nms else path
        if is_darknet:
            export_darknet(model, path, tasks[0], arguments.img_size)
        elif arguments.int8:
            from utils.int8_export import export_int8

            export_int8(model, network, tasks, arguments.img_size, arguments.data)
        else:
            export_onnx(model, network, tasks, arguments.img_size)
        if add_nms:
            add_nms(network, path)
    print(f"Wrote {', '.join(map(str, paths))}")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    return run_command(partial(export, arguments), arguments.plugins)


if __name__ == "__main__":
    sys.exit(main())
