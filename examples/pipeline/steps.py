"""The three steps of pipeline.yaml: make points on a line, fit it, and judge the fit on other points."""

import json
import random
import statistics
import sys
from pathlib import Path


def prepare() -> None:
    noise = random.Random(0)
    for part in ("train", "test"):
        points = [(x, 3 * x + 1 + noise.gauss(0, 0.1)) for x in range(100)]
        Path(f"{part}.json").write_text(json.dumps(points))


def train() -> None:
    xs, ys = zip(*json.loads(Path("points/train.json").read_text()), strict=True)
    Path("model.json").write_text(json.dumps(statistics.linear_regression(xs, ys)))


def evaluate() -> None:
    slope, intercept = json.loads(Path("fit/model.json").read_text())
    points = json.loads(Path("points/test.json").read_text())
    report = f"mean error: {statistics.mean(abs(slope * x + intercept - y) for x, y in points):.1f}"
    print(report)
    Path("report.txt").write_text(report)


{"prepare": prepare, "train": train, "evaluate": evaluate}[sys.argv[1]]()
