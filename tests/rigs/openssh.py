"""OpenSSH's real clients, with the settings that `rayfleet ssh-config` prints."""

import os
import runpy
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE

from rigs.needs import need
from rigs.waiting import until

ROOT = Path(__file__).parents[2]
PATIENCE = 120


def need_openssh():
    need(shutil.which("ssh") and shutil.which("rsync"), "apt-get install openssh-client rsync")
    runpy.run_path(str(ROOT / "hatch_build.py"))["build"]()  # in case the deputy's C has changed


class OpenSsh:
    """Runs the clients in a folder of its own. They read none of the user's settings."""

    def __init__(self, folder, environment):
        need_openssh()
        self.folder = folder
        self.environment = os.environ | {"RAYFLEET_HOME": str(folder / "home")} | environment
        self.config = folder / "ssh_config"
        self.config.write_text(self.rayfleet("ssh-config").stdout)
        self._options = ["-F", str(self.config)]

    def rayfleet(self, *words, **options):
        return self.run([sys.executable, "-m", "rayfleet", *words], **options)

    def run(self, command, code=0, input="", **options):
        options = {"text": isinstance(input, str), "cwd": self.folder, "env": self.environment} | options
        done = subprocess.run(command, input=input, capture_output=True, timeout=PATIENCE, **options)
        assert code is None or done.returncode == code, done.stderr
        return done

    def command(self, program, *words):
        if program == "rsync":
            return [program, "-e", " ".join(["ssh", *self._options]), *map(str, words)]
        return [program, *self._options, *map(str, words)]

    def __call__(self, program, *words, **options):
        return self.run(self.command(program, *words), **options)

    @contextmanager
    def started(self, *words, **options):
        """An ssh in the background, which is killed afterwards."""
        options = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, "env": self.environment} | options
        with subprocess.Popen(self.command("ssh", *words), cwd=self.folder, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    @contextmanager
    def sharing_one_connection(self, host):
        """Have every client use a ControlMaster, as editors do. It also spares each the proxy's start."""
        self._options += ["-o", "ControlPath=control"]  # relative, as a socket's path must be short
        try:
            with self.started("-MN", host) as master:
                until(lambda: (self.folder / "control").exists() or master.poll() is not None)
                assert master.poll() is None, master.stderr.read()
                yield master
        finally:
            del self._options[-2:]
            (self.folder / "control").unlink(missing_ok=True)
