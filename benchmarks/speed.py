"""Speed and memory on the CPU, each as a ratio to a peer in the same run. Run it on an otherwise idle machine."""

import argparse
import json
import re
import statistics
import sys
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks.common import PEAK_MEMORY, ROOT, describe_machine, run
from models import Darknet, load_model, save_checkpoint
from models.charts import save
from models.surgery.adding import Head, arrange_heads
from models.surgery.costs import describe_parts
from models.surgery.transfer import transfer_weights
from utils.inference.detector import Detector
from utils.inference.sources import find_sources
from utils.tables import format_table
from utils.timing import median_seconds

MODELS = ("yolo-fastest-1.1", "yolo-fastest-1.1-xl")
HEAD_COUNTS = (1, 2, 4, 8)
FRAME_WITH_PEOPLE = 250


class Benchmarks:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.arguments, self.scratch = arguments, scratch
        self.clip = arguments.data / "video/people.mp4"
        self.weights = [arguments.models / f"{name}.weights" for name in MODELS]

    def video(self) -> None:
        """detect.py against OpenCV 4's DetectionModel, by each one's own clock and by the whole process's."""
        rows = []
        for weights in self.weights:
            peer = ["benchmarks/opencv_peer.py", "pipeline", weights.with_suffix(".cfg"), weights, self.clip]
            turns = [
                (run(self._detect(weights, self.clip)), run(peer, self._opencv4()))
                for _ in range(self.arguments.rounds)
            ]
            rates, peer_rates = ([_rate(finished.output) for finished in side] for side in zip(*turns, strict=True))
            ratios = [rate / peer_rate for rate, peer_rate in zip(rates, peer_rates, strict=True)]
            whole = statistics.median(opencv.seconds / detect.seconds for detect, opencv in turns)
            spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            backend = re.findall(r"\((\w+) back end", turns[-1][0].output)[0]
            rows.append([weights.stem, backend, *map(statistics.median, (rates, peer_rates)), spread, f"{whole:.2f}"])
        print(format_table(["frames/s", "back end", "detect.py", "OpenCV 4", "ratio", "with start-up"], rows))

    def agreement(self) -> None:
        """The default back end's detections on the video against torch's."""
        for weights in self.weights:
            commands = [self._detect(weights, self.clip, *flags) for flags in ((), ("--backend", "torch"))]
            for command in commands:
                run(command)
            files = (Path(str(command[-1]), "detections.jsonl").read_text().splitlines() for command in commands)
            frames = [[json.loads(line)["detections"] for line in pair] for pair in zip(*files, strict=True)]
            same = [(a, b) for a, b in frames if [box["label"] for box in a] == [box["label"] for box in b]]
            gaps = [np.abs(np.subtract(x["box"], y["box"])).max() for a, b in same for x, y in zip(a, b, strict=True)]
            print(
                f"{weights.stem}: {len(same)} of {len(frames)} frames have the same labels as torch, "
                f"with {len(gaps)} boxes at most {max(gaps):.2f} px apart"
            )

    def heads(self) -> None:
        """Latency for one frame: a model with N ten-class heads against N models with one."""
        base, files = load_model(self.weights[0]), {}
        for count in HEAD_COUNTS:
            files[count] = self.scratch / f"heads{count}.pt"
            save_checkpoint(files[count], _with_heads(base, count))
        frame = self._frame()
        figure = Figure((9, 3), layout="constrained")
        for backend, axes in zip(("torch", "onnx", "openvino"), figure.subplots(1, 3), strict=True):
            jobs = {f"heads{n}": partial(Detector(files[n], backend=backend, device="cpu"), frame) for n in HEAD_COUNTS}
            jobs |= {f"model{n}": partial(Detector(files[1], backend=backend, device="cpu"), frame) for n in range(8)}
            times = {name: seconds * 1000 for name, seconds in median_seconds(jobs, rounds=40).items()}
            shared = [times[f"heads{count}"] for count in HEAD_COUNTS]
            apart = [sum(times[f"model{index}"] for index in range(count)) for count in HEAD_COUNTS]
            print(format_table([f"ms, {backend}", *map(str, HEAD_COUNTS)], [["heads", *shared], ["models", *apart]]))
            print(f"Each extra head adds {(shared[-1] / shared[0] - 1) / (HEAD_COUNTS[-1] - 1):.1%}\n")
            axes.plot(HEAD_COUNTS, apart, "o-", color="grey", label="separate models")
            axes.plot(HEAD_COUNTS, shared, "o-", label="heads on one trunk")
            axes.set(title=backend, xlabel="tasks", ylabel="ms per frame", xticks=HEAD_COUNTS, ylim=0)
        figure.axes[0].legend()
        save(figure, self.arguments.out / "heads.png")

    def free_heads(self) -> None:
        """What a ten-class anchor-free head adds to a frame, beside what it adds to the FLOPs."""
        frame, rows = self._frame(), []
        for weights in self.arguments.anchor_free:
            models = [_with_heads(load_model(weights), count) for count in (1, 4)]
            few, many = (sum(part.flops for part in describe_parts(model)) for model in models)
            rows.append([weights.stem, f"{(many / few - 1) / 3:.1%}"])
            for backend in ("onnx", "openvino"):
                # Two frames, for the streams of one thread that a video has.
                one, four = (partial(Detector(arm, backend=backend, device="cpu", frames=2), frame) for arm in models)
                times = [median_seconds({"one": one, "four": four}, 3, 1) for _ in range(25)]
                rows[-1].append(f"{(statistics.median(turn['four'] / turn['one'] for turn in times) - 1) / 3:.1%}")
        print(format_table(["Each extra head", "FLOPs", "time, ONNX Runtime", "time, OpenVINO"], rows))

    def training(self) -> None:
        """Whole training steps at 320 px and batch 16 against a bare forward and backward pass."""
        common = ["--weights", self.weights[0], "--data", self.arguments.data / "voc/first10_train.json"]
        arms = {
            "plain PyTorch": ["plain", "--dropout"],
            "plain PyTorch, dropout off": ["plain"],
            "multiyolo": ["multiyolo"],
            "multiyolo --cache": ["multiyolo", "--cache"],
        } | ({"multiyolo --compile": ["multiyolo", "--compile"]} if self.arguments.compile else {})
        rates: dict[str, list[float]] = {name: [] for name in arms}
        for _ in range(self.arguments.rounds):
            for name, flags in arms.items():
                rates[name].append(_rate(run(["benchmarks/training_speed.py", *flags, *common]).output))
        medians = {name: statistics.median(values) for name, values in rates.items()}
        peers = list(medians.values())[:2]
        rows = [[name, rate, *(f"{rate / peer:.2f}" for peer in peers)] for name, rate in medians.items()]
        print(format_table(["training", "images/s", "x plain", "x plain, dropout off"], rows))

    def memory(self) -> None:
        """Peak memory of detect.py, drawing included, on the video and on ten copies of it end to end."""
        import av

        longer = self.scratch / "ten.mp4"
        with av.open(self.clip) as source, av.open(longer, "w") as target:
            stream = source.streams.video[0]
            copy, packets = target.add_stream_from_template(stream), [p for p in source.demux(stream) if p.size]
            for _ in range(10):
                for packet in packets:
                    again = av.Packet(bytes(packet))
                    again.pts, again.dts, again.time_base = packet.pts, packet.dts, packet.time_base
                    again.is_keyframe, again.stream = packet.is_keyframe, copy
                    target.mux(again)
                    packet.pts, packet.dts = (
                        int(at or 0) + int(stream.duration or 0) for at in (packet.pts, packet.dts)
                    )
        Detector(self.weights[0], backend="onnx")  # Exporting imports torch, which neither run should pay for.
        peaks = []
        for clip in (self.clip, longer):
            _, *flags = self._detect(self.weights[0], clip, "--img-size", "128")
            flags.remove("--no-draw")
            script = f"import detect; detect.main(); print({PEAK_MEMORY})"
            *_, summary, peak = run(["-c", script, *flags]).output.splitlines()
            peaks.append(float(peak))
            print(f"{summary.partition(',')[0]}: {peaks[-1]:.0f} MB")
        print(f"Ten times the video takes {peaks[1] / peaks[0]:.3f} x the memory")

    def startup(self) -> None:
        """How long --help takes."""
        for script in ("train.py", "detect.py", "val.py", "export.py", "heads.py"):
            print(f"{script} --help: {statistics.median(run([script, '--help']).seconds for _ in range(5)):.2f} s")

    def darknet(self) -> None:
        """The second of two heads, exported for Darknet and run by OpenCV 4's importer."""
        base = load_model(self.weights[0])
        names = {"a": base.class_names["default"][3:8], "b": base.class_names["default"][:3]}
        model = Darknet(arrange_heads(base.graph, [Head(task, "default") for task in names], "108"), names).eval()
        transfer_weights(base, model)
        checkpoint, cfg, inputs, outputs = (self.scratch / name for name in ("two.pt", "b.cfg", "in.npy", "out.npz"))
        save_checkpoint(checkpoint, model)
        run(["export.py", "--weights", checkpoint, "--tasks", "b", "--out", cfg])
        images = torch.rand(1, 3, 320, 320, generator=torch.Generator().manual_seed(0))
        np.save(inputs, images.numpy())
        run(
            ["benchmarks/opencv_peer.py", "outputs", cfg, cfg.with_suffix(".weights"), inputs, outputs], self._opencv4()
        )
        with torch.no_grad():  # OpenCV orders its rows by cell, then anchor.
            expected = torch.cat([layer[0].permute(1, 2, 0, 3).flatten(0, 2) for layer in model(images)["b"]])
        actual = np.concatenate(list(np.load(outputs).values()))
        gap = np.abs(np.column_stack([expected[:, :4] / 320, expected[:, 4].sigmoid()]) - actual[:, :5]).max()
        print(f"OpenCV 4 reads the Darknet export; boxes (as fractions) and objectness differ by at most {gap:.1e}")

    def _frame(self) -> np.ndarray:
        return next(islice(find_sources([str(self.clip)])[0].frames(), FRAME_WITH_PEOPLE, None)).rgb()

    def _detect(self, weights: Path, clip: Path, *flags: str) -> list[object]:
        common = ["--weights", weights, "--source", clip, "--no-draw", "--save-json", "--device", "cpu"]
        return ["detect.py", *common, *flags, "--out", mkdtemp(dir=self.scratch)]

    def _opencv4(self) -> Path:
        python = self.arguments.opencv4 / "bin/python"
        if not python.exists():
            run(["-m", "venv", self.arguments.opencv4])
            run(["-m", "pip", "install", "opencv-python-headless>=4.10,<5"], python)
        return python


def _with_heads(base: Darknet, count: int) -> Darknet:
    """Each has the base's first ten classes, and box voting, as train.py's heads do."""
    tasks, (template,) = [f"task{index}" for index in range(count)], base.tasks
    graph = arrange_heads(base.graph, [Head(task, template) for task in tasks])
    graph = graph.edited({graph.outputs[task][0]: {"box_voting": 1} for task in tasks})
    model = Darknet(graph, dict.fromkeys(tasks, base.class_names[template][:10]))
    transfer_weights(base, model)
    for parameter in model.parameters():  # A runtime would compute equal heads only once.
        parameter.data *= 1 + 1e-3 * torch.randn_like(parameter)
    return model.eval()


def _rate(output: str) -> float:
    return float(re.findall(r"([\d.]+) (?:frames|images)/s", output)[-1])


def main() -> None:
    parts = [name for name in vars(Benchmarks) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with video/people.mp4 and voc")
    parser.add_argument("--models", type=Path, help="the Darknet pairs; default: ../darknet/models beside the data")
    parser.add_argument("--anchor-free", type=Path, nargs="+", default=[], help="models for the part free_heads")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="also time --compile, which takes minutes to start")
    parser.add_argument("--opencv4", type=Path, default=ROOT / ".venv-opencv4", help="made if it is missing")
    parser.add_argument("--out", type=Path, default=Path("runs/speed"))
    arguments = parser.parse_args()
    arguments.data = arguments.data.resolve()
    arguments.models = (arguments.models or arguments.data.parent / "darknet/models").resolve()
    print(describe_machine())
    with TemporaryDirectory() as scratch:
        for part in arguments.parts:
            print(f"\n== {part} ==", flush=True)
            getattr(Benchmarks(arguments, Path(scratch)), part)()


if __name__ == "__main__":
    main()
