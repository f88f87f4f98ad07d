"""OpenCV 4's Darknet importer, run by speed.py in an environment of its own. It imports nothing of multiyolo."""

import argparse
import time

import cv2
import numpy as np


def time_pipeline(cfg: str, weights: str, video: str) -> None:
    model = cv2.dnn.DetectionModel(weights, cfg)
    model.setInputParams(1 / 255, (320, 320), swapRB=True)
    capture, frames, started = cv2.VideoCapture(video), 0, time.perf_counter()
    while (frame := capture.read()[1]) is not None:
        model.detect(frame, 0.25, 0.5)
        frames += 1
    print(f"{frames} frames, {frames / (time.perf_counter() - started):.1f} frames/s")


def save_outputs(cfg: str, weights: str, images: str, out: str) -> None:
    network = cv2.dnn.readNet(weights, cfg)
    network.setInput(np.load(images))
    np.savez(out, *network.forward(network.getUnconnectedOutLayersNames()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("pipeline", "outputs"))
    parser.add_argument("files", nargs="+")
    arguments = parser.parse_args()
    if arguments.job == "pipeline":
        time_pipeline(*arguments.files)
    else:
        save_outputs(*arguments.files)
