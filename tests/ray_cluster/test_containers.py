"""An action's Ray cluster in containers, whose head and workers share no folder."""

import sys
import sysconfig
from pathlib import Path

import pytest

from rigs.images import image
from rigs.own_ray import fleet_with_two_cards, log_of, printed
from rigs.repository import write_files

pytestmark = [pytest.mark.slow, pytest.mark.cluster]

CODE = {
    "helper.py": "import os\ndef whereabouts(): return os.getuid(), os.environ['RAYFLEET_ACTION_ID']",
    "main.py": """
import signal, sys, time, helper, ray
ray.init()
told = []
signal.signal(signal.SIGTERM, lambda *_: told.append(True))
on_a_slice = ray.remote(num_gpus=1)(lambda: helper.whereabouts())
print("began", sys.argv[1], ray.get(on_a_slice.remote()))
while not told:
    time.sleep(0.05)
time.sleep(1)
print("saved", ray.get(on_a_slice.remote()))
sys.exit(7)
""",
}


def test_an_images_entry_point_runs_on_its_ray_as_its_user_and_keeps_that_ray_through_a_stop(tmp_path):
    python = str(Path(sys.executable).resolve())
    # The image borrows this machine's Python and libraries, and the packages without rayfleet's own.
    libraries = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}"
    volumes = [f"{sys.base_prefix}:{sys.base_prefix}:ro", f"{libraries}:{libraries}:ro"]
    volumes.append(f"{sysconfig.get_path('purelib')}:/packages:ro")
    changes = [
        f"ENV PYTHONPATH=/packages PATH={Path(python).parent}:/bin:/usr/bin",
        "USER 1234",
        'ENTRYPOINT ["python3", "main.py"]',
    ]
    (tmp_path / "fleet").mkdir()
    with (
        image(programs=[python, "/bin/bash"], command=["as told"], changes=changes) as name,
        fleet_with_two_cards(tmp_path / "fleet") as rig,
    ):
        ray = {"workers": 1, "gpu_memory": "1GiB"}
        code = write_files(tmp_path / "code", CODE)
        action = rig.fleet.submit(image=name, network="host", volumes=volumes, code=code, ray=ray)
        printed(action, "began as told")
        (worker,) = action.view["parts"]

        action.stop()

        assert action.wait(120).exit_code == 7, log_of(action)
        assert f"saved (1234, '{worker['id']}')" in log_of(action)
