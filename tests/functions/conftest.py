import os
import subprocess
import sys
import textwrap

import pytest

from rigs.sdk import one_node_fleet


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYFLEET_HOME", str(tmp_path_factory.mktemp("home")))
        with one_node_fleet(tmp_path_factory.mktemp("fleet")) as rig:
            yield rig


@pytest.fixture
def fleet(rig):
    return rig.fleet


@pytest.fixture
def program(rig, tmp_path):
    """Starts a user's script, in which `fleet` is connected."""
    started = []

    def start(text):
        file = tmp_path / "program.py"
        file.write_text("import rayfleet\nfleet = rayfleet.connect()\n" + textwrap.dedent(text))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = os.environ | rig.environment
        started.append(subprocess.Popen([sys.executable, "-u", file], env=environment, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()
