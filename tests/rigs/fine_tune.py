"""Runs examples/fine_tune on a local cluster with the real PyTorch and transformers, and kills its node."""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import rayfleet
from rigs.needs import need
from rigs.waiting import until

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples" / "fine_tune"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
RIG = Path(os.environ.get("RAYFLEET_FRAMEWORKS_RIG") or _CACHE / "rayfleet" / "frameworks-rig")
_OFFLINE = {
    "HF_HOME": str(RIG / "models"),
    "HF_HUB_OFFLINE": "1",
    "PIP_NO_INDEX": "1",
    "OMP_NUM_THREADS": "1",
}
# Without these, each step spends a third of its time on fresh pages for the same tensors.
_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
# Some machines choose their own kernels with these, and each kernel rounds differently.
_KERNELS = {name: value for name, value in os.environ.items() if name.startswith("OPENBLAS_")}
_ENVIRONMENT = {**_OFFLINE, **_ALLOCATOR, **_KERNELS}
SAVE_STEPS = 10
_LAST_SAVED_STEP = "$(ls checkpoints 2>/dev/null | cut -d- -f2 | sort -n | tail -1)"
_MODEL = "distilbert/distilgpt2"
_PATIENCE = 300


def command(steps):
    """The example's command, made light enough for two cores, and with a rate that ignores `steps`."""
    return (
        "python3 train.py --corpus corpus --output_dir checkpoints --model_dir model "
        f"--max_steps {steps} --save_steps {SAVE_STEPS} --save_total_limit 2 --lr_scheduler_type constant "
        "--per_device_train_batch_size 1 --block_size 32 --optim sgd --disable_tqdm true"
    )


def weights_of(folder):
    with (folder / "model" / "model.safetensors").open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def undisturbed_weights(steps):
    """Train with no fleet and no checkpoint. A run that resumes rightly every time ends with the same."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shutil.copy(EXAMPLE / "train.py", folder)
        (folder / "corpus").symlink_to(ROOT / "docs" / "guides")
        env = {**_ENVIRONMENT, "PATH": str(RIG / "bin")}  # and no more, as an action inherits little
        subprocess.run(
            f"{command(steps)} --save_strategy no",
            shell=True,
            cwd=folder,
            env=env,
            check=True,
            capture_output=True,
        )
        return weights_of(folder)


class Kill(NamedTuple):
    attempt: int
    doing: str
    saved: str  # the checkpoint from which the next attempt must start, or the model's name


class FineTune:
    """A run that cannot end before it has been killed `kills` times, and then ends a few steps later."""

    def __init__(self, cluster, kills):
        need((RIG / "complete").exists(), "run scripts/install-frameworks-rig")
        self._cluster = cluster
        variables = [word for name, value in _ENVIRONMENT.items() for word in ("--env", f"{name}={value}")]
        steps = f"$((RAYFLEET_ATTEMPT <= {kills} ? 100000 : {_LAST_SAVED_STEP} + {SAVE_STEPS}))"
        submitted = cluster.rayfleet(
            *("submit", "-f", EXAMPLE / "action.yaml", "--sync", "2s", *variables),
            *("--command", command(steps)),
            env={"PATH": f"{RIG / 'bin'}:{cluster.env['PATH']}"},  # a local node runs with its submitter's
        )
        self.id = submitted.stdout.strip()
        self._fleet = rayfleet.connect(cluster.file)
        self.action = self._fleet.action(self.id)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._fleet.close()

    def view(self):
        view = self.action.view
        assert view["state"] not in ("failed", "stopped"), f"{view['reason']}\n{self.log(view['attempt'])}"
        return view

    def log(self, attempt):
        return "\n".join(self.action.logs(attempt=attempt))

    def await_placement(self):
        until(lambda: self.view()["state"] != "pending", "a node", timeout=_PATIENCE, every=0.2)

    def await_training(self):
        attempt = self.view()["attempt"]
        until(lambda: self.started_from(attempt), "the training to begin", timeout=_PATIENCE, every=0.2)

    def await_checkpoint(self):
        """Wait until the present attempt has saved something."""

        def has_one():
            view = self.view()
            saved = view["saved"]
            return saved is not None and saved["attempt"] == view["attempt"] and saved["files"] > 0

        until(has_one, "a saved checkpoint", timeout=_PATIENCE, every=0.2)

    def kill_node(self):
        """Kill its node with SIGKILL, and wait until it is requeued."""
        view = self.view()
        (node,) = [node for node in self._cluster.workers() if node.id == view["node"]]
        node.kill()
        until(lambda: self.view()["attempt"] > view["attempt"], "the requeue", timeout=_PATIENCE, every=0.2)
        return Kill(view["attempt"], view["reason"] or view["state"], self._last_saved())

    def _last_saved(self):
        """Name the latest checkpoint that `get` gives, however little of it there is."""
        with tempfile.TemporaryDirectory() as folder:
            self._cluster.rayfleet("get", self.id, folder, "--only", "config.json", check=False)
            steps = [int(path.name.rpartition("-")[2]) for path in Path(folder).glob("checkpoints/*")]
        return f"checkpoints/checkpoint-{max(steps)}" if steps else _MODEL

    def started_from(self, attempt):
        """Say what an attempt resumed from, or None if it did not live to say."""
        found = re.search(r"^starting from (\S+)$", self.log(attempt), re.MULTILINE)
        return found[1] if found else None

    def last_step(self):
        return int(re.search(r"^finished at step (\d+)$", self.log(self.view()["attempt"]), re.MULTILINE)[1])

    def fetch_model(self, folder):
        until(lambda: self.view()["state"] == "succeeded", "its end", timeout=_PATIENCE, every=0.2)
        self._cluster.rayfleet("get", self.id, folder, "--only", "model")
        return weights_of(folder)
