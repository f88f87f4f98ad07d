"""The time and memory of reading 100,000 labelled images, as a ratio to 10,000."""

import argparse
import io
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from PIL import Image

from benchmarks.common import PEAK_MEMORY, describe_machine, run

SCAN = f"""
import sys, time
from utils.datasets.catalogue import Catalogue
from utils.datasets.summary import summarise
def peak(): return {PEAK_MEMORY}
before, started = peak(), time.perf_counter()
catalogue = Catalogue(sys.argv[1:])
summarise(catalogue)
print(len(catalogue.checked().train + catalogue.data.val), time.perf_counter() - started, peak() - before)
"""


def write_dataset(folder: Path, count: int) -> None:
    picture = io.BytesIO()
    Image.new("RGB", (64, 48)).save(picture, "JPEG")
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for index in range(count):
        (folder / f"images/{index}.jpg").write_bytes(picture.getvalue())
        (folder / f"labels/{index}.txt").write_text("".join(f"{row} 0.{row + 3} 0.5 0.2 0.2\n" for row in range(5)))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(describe_machine())
    costs = []
    with TemporaryDirectory() as scratch:
        for count in (10_000, 100_000):
            write_dataset(Path(scratch, str(count)), count)
            scans = (run(["-c", SCAN, Path(scratch, str(count))]).output.split() for _ in range(2))
            images, seconds, megabytes = min(tuple(map(float, scan)) for scan in scans)
            print(f"{images:,.0f} images: {seconds:.1f} s, {megabytes:.0f} MB above the imports")
            costs.append((seconds, megabytes))
    print(
        f"Ten times as many: {costs[1][0] / costs[0][0]:.1f} x the time, {costs[1][1] / costs[0][1]:.1f} x the memory"
    )


if __name__ == "__main__":
    main()
