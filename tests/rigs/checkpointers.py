"""Programs that write checkpoints as real ones do, and what they need to resume. This also runs as a script.

    python checkpointers.py KIND PAUSE

Each writer yields wherever it could be killed. `resume` gives the step that a folder resumes from, 0 if it
would begin anew, and raises if it would crash or mix two steps. It imports only the standard library.
"""

import itertools
import json
import os
import re
import shutil
import sys
import time
import zipfile
from io import BytesIO
from pathlib import Path

SIZE = 40_000


def content(step):
    return f"{step:08d}".encode() * (SIZE // 8)


def step_in(data):
    step = int(data[:8])
    assert data == content(step), "the file is torn"
    return step


def write(path, step):
    with open(path, "wb", buffering=0) as file:
        yield
        for start in range(0, SIZE, SIZE // 2):
            file.write(content(step)[start : start + SIZE // 2])
            yield
    yield


def torch_save(path, step):
    with open(path, "wb", buffering=0) as file:
        yield
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("data", content(step))
            yield
    yield


def trainer(folder, step):
    checkpoint = folder / f"checkpoint-{step}"
    checkpoint.mkdir(exist_ok=True)
    yield
    yield from write(checkpoint / f".tmp{chr(96 + step % 26)}", step)  # as safetensors does
    next(checkpoint.glob(".tmp*")).rename(checkpoint / "model.bin")
    yield from torch_save(checkpoint / "optimizer.pt", step)
    with open(checkpoint / "trainer_state.json", "w") as state:
        yield
        json.dump({"global_step": step}, state)
    yield
    older = folder / f"checkpoint-{step - 1}"
    for file in sorted(older.glob("*")):
        file.unlink()
        yield
    shutil.rmtree(older, ignore_errors=True)


def in_place(folder, step):
    yield from torch_save(folder / "last.ckpt", step)


def raw_in_place(folder, step):
    yield from write(folder / "weights", step)


def pair_in_place(folder, step):
    yield from write(folder / "model.bin", step)
    yield from write(folder / "optimizer.bin", step)


def renamed(folder, step):
    yield from write(folder / "model.bin.tmp", step)
    os.replace(folder / "model.bin.tmp", folder / "model.bin")


def numbered_pair(folder, step):
    yield from write(folder / f"model-{step}.bin", step)
    yield from write(folder / f"optimizer-{step}.bin", step)


WRITERS = {
    each.__name__: each for each in (trainer, in_place, raw_in_place, pair_in_place, renamed, numbered_pair)
}


def resume(kind, files):
    """`files` maps the paths that the next attempt would find to their contents; a folder's is None."""
    if kind in ("trainer", "numbered_pair"):
        numbers = [re.match(r"(?:checkpoint|model)-(\d+)", path) for path in files]
        step = max((int(number[1]) for number in numbers if number), default=0)
        if step and kind == "trainer":
            assert json.loads(files[f"checkpoint-{step}/trainer_state.json"]) == {"global_step": step}
            assert step_in(files[f"checkpoint-{step}/model.bin"]) == step
            assert _unzipped(files[f"checkpoint-{step}/optimizer.pt"]) == step
        elif step:
            assert step_in(files[f"model-{step}.bin"]) == step_in(files[f"optimizer-{step}.bin"]) == step
        return step
    name = {"in_place": "last.ckpt", "raw_in_place": "weights"}.get(kind, "model.bin")
    if name not in files:
        return 0
    step = _unzipped(files[name]) if kind == "in_place" else step_in(files[name])
    assert kind != "pair_in_place" or step_in(files["optimizer.bin"]) == step, "two steps are mixed"
    return step


def _unzipped(data):
    return step_in(zipfile.ZipFile(BytesIO(data)).read("data"))


def main(kind, pause):
    print(os.getpid(), flush=True)
    folder = Path(os.environ["RAYFLEET_OUTPUT_DIR"])
    with open(folder / "loss.csv", "a", buffering=1) as log:
        for step in itertools.count(1):
            for moment, _ in enumerate(WRITERS[kind](folder, step)):
                print(f"{step},{moment}", file=log)
                print(f"at {step}.{moment};", flush=True)
                time.sleep(pause)
            while step == 1 and not (folder.parent / "go").exists():
                print(f"{step},", file=log)
                time.sleep(pause)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
