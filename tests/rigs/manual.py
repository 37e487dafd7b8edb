"""Runs the manual's pages as they are written: on a fleet with no Ray, unless a page uses Ray itself."""

import contextlib
import dataclasses
import os
import re
import sys
from unittest import mock

import yaml

from rayfleet.formats.connection import Connection, cluster_file
from rayfleet_actors.gateway.server import Gateway
from rayfleet_provider.setup.prepare import catalog_of
from rigs.cluster import Terminal, example, temporary_home
from rigs.fleet import InProcessFleet, free_port
from rigs.pages import MANUAL, blocks, needs_ray

_LANGUAGES = ("sh", "python", "console")
_USES_RAY = re.compile(r"\bray\.init\(|(?:^|\$ |\$\()\s*ray [a-z]", re.MULTILINE)
_STARTS_OR_ENDS_A_CLUSTER = re.compile(r"\brayfleet (?:up|down)\b|\bray (?:up|down|start|stop)\b")
_COMMAND_AND_OUTPUT = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


def _code(page):
    return [block.text for block in blocks(page) if block.runs and block.language in _LANGUAGES]


def _on_ray(page):
    """Code that uses Ray counts even without its mark, since it would start a Ray of its own."""
    return needs_ray(page) or any(map(_USES_RAY.search, _code(page)))


def runnable_pages(*, with_ray):
    return [page for page in MANUAL if _code(page) and _on_ray(page) == with_ray]


@contextlib.contextmanager
def example_fleet(folder):
    """A terminal whose last cluster is the example file's fleet, running in this process."""
    config = example(fleet={"linger": "10m"})
    with temporary_home() as home:
        terminal = Terminal(home)
        gateway = Gateway(free_port(), folder)
        types = catalog_of(config).values()
        rig = InProcessFleet(folder, types, config["provider"]["fleet"], config["max_workers"], gateway)
        rig.config = dataclasses.replace(rig.config, cluster=config["cluster_name"])
        # Actions inherit this process's variables, and must not write to the developer's home.
        with mock.patch.dict(os.environ, HOME=str(home), PATH=terminal.env["PATH"]), rig:
            terminal.connection = Connection(
                rig.config.cluster, "local", rig.port, gateway.port, 0, rig.token
            )
            terminal.connection.save()
            cluster_file(rig.config.cluster).write_text(yaml.safe_dump(config))
            yield terminal


def run_page(page, terminal, folder):
    """Run the page's blocks in order, in one folder."""
    variables = {"URL": terminal.connection.url, "RAYFLEET_TOKEN": terminal.connection.token}
    reader = _Reader(terminal, folder, variables)
    for block in blocks(page):
        if block.runs:
            reader.follow(block)


class _Reader:
    def __init__(self, terminal, folder, variables):
        self._terminal = terminal
        self._folder = folder
        self._variables = variables

    def follow(self, block):
        if block.file_name:
            (self._folder / block.file_name).write_text(block.text)
        elif block.language == "sh":
            output = self._bash(block.text, "-euo", "pipefail")
            assert '"error":' not in output  # curl exits with 0 regardless
        elif block.language == "console":
            self._replay(block.text)
        elif block.language == "python" and "ray.init(" in block.text:
            (self._folder / "snippet.py").write_text(block.text)
            assert "GPU-" in self._terminal.job("python", "snippet.py", working_dir=self._folder)
        elif block.language == "python":
            assert self._run(sys.executable, "-c", block.text)

    def _replay(self, session):
        for command, shown in _COMMAND_AND_OUTPUT.findall(session):
            if command.startswith("cat "):
                (self._folder / command.removeprefix("cat ")).write_text(shown)
            assert self._bash(command).split() == shown.split()

    def _bash(self, script, *flags):
        assert not _STARTS_OR_ENDS_A_CLUSTER.search(script), (
            f"A page may not start or end a cluster. Put `<!-- not run: WHY -->` above this block:\n{script}"
        )
        return self._run("bash", *flags, "-c", script)

    def _run(self, *command):
        return self._terminal.run(*command, cwd=self._folder, env=self._variables).stdout
