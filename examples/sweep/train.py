"""Fits y = 3x by gradient descent, and saves how well it did."""

import json
import os
import sys
from pathlib import Path

rate = float(sys.argv[1])
weight = 0.0
for _ in range(20):
    weight -= rate * 2 * (weight - 3)
result = {"rate": rate, "loss": (weight - 3) ** 2}
print(result)
Path(os.environ["RAYFLEET_OUTPUT_DIR"], "result.json").write_text(json.dumps(result))
