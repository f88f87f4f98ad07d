"""How often a head that was added to COCO's fires on an unrelated video, with and without --background.

The first half of the video gives the background frames, and the second half is run.
"""

import argparse
import sys
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import multiyolo
from benchmarks.common import add_study_flags, describe_machine, run_study
from utils.inference.sources import find_sources
from utils.inference.video.encoding import H264Writer
from utils.tables import format_table


def halves(video: Path, folder: Path) -> list[Path]:
    (source,), paths = find_sources([str(video)]), [folder / "first.mp4", folder / "second.mp4"]
    frames = source.frames()
    for path in paths:
        with closing(H264Writer(path, next(source.frames()).bgr, source.fps)) as writer:
            for number, frame in zip(range(int(source.length) // 2), frames, strict=False):
                writer.write(frame.rgb(), number / source.fps)
    return paths


def benchmark(arguments: argparse.Namespace) -> None:
    arguments.out.mkdir(parents=True, exist_ok=True)
    first, second = halves(arguments.data / "video/people.mp4", arguments.out)
    model = {"keep_base": "coco", "freeze": "trunk", "branch_at": "stride32", "img_size": 320}
    arms, data = {"without": {}, "with": {"background": first}}, {"fish": arguments.data / "aquarium"}
    rows = []
    for name, arm in run_study(arguments, "runs", **model, data=data, epochs=arguments.epochs, arms=arms).items():
        detector = multiyolo.Detector(arm.checkpoints[0][0], tasks="fish")
        fired = [bool(result.detections) for result in detector.stream(second)]
        rows.append([name, f"{sum(fired)} of {len(fired)}"])
    print(describe_machine())
    print(format_table(["--background", "frames with a fish"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="see docs/benchmarks.md")
    parser.add_argument("--epochs", type=int, default=12)
    add_study_flags(parser, "runs/background")
    benchmark(parser.parse_args())
