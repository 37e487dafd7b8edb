"""What `rayfleet init`, `up` and `down` do. The last two run stock `ray up` and `ray down`."""

import collections
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import yaml

from rayfleet.errors import FleetError
from rayfleet.formats import connection
from rayfleet.formats.documents import read_document
from rayfleet.protocol.catalog import CardOffer
from rayfleet.protocol.notices import NOTE, PROGRESS, WARNING
from rayfleet.specs.cluster import PROVIDER_MODULE
from rayfleet.specs.units import format_mib
from rayfleet.storage.files import replace_file
from rayfleet_provider.cloud import Config
from rayfleet_provider.setup import prepare, storage
from rayfleet_provider.setup.ending import FORCE_VARIABLE

THIS_MACHINE = "this-machine"  # the name of the cluster that needs no file

File = str | os.PathLike[str]
Progress = Callable[[str], None]

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LOG_PREFIX = re.compile(r"^\d{4}-\d\d-\d\d [\d:,]+\s+[A-Z]+ \w+\.py:\d+ -- ")
_OUR_MESSAGE = re.compile(f"(?:{WARNING}|{NOTE}).*")
_LINES_SHOWN = 25
_UNDOING_SECONDS = 15


def this_machine(cards: Sequence[CardOffer]) -> Path:
    """Write the file of a one-node fleet with these real cards."""
    gpus = [{"model": card.model, "memory": format_mib(card.memory_mib)} for card in cards if card.memory_mib]
    cluster = {
        "cluster_name": THIS_MACHINE,
        "max_workers": 0,
        "provider": {"type": "external", "module": PROVIDER_MODULE, "cloud": "local"},
        "head_node_type": "head",
        "available_node_types": {"head": {"node_config": {"gpus": gpus}, "resources": {}}},
        "setup_commands": [],
        "head_setup_commands": [],
        "worker_setup_commands": [],
    }
    file = connection.cluster_folder(THIS_MACHINE) / "this-machine.yaml"
    replace_file(file, yaml.safe_dump(cluster, sort_keys=False).encode())
    return file


def check(file: File) -> Config:
    """Read a cluster file, and raise if anything is wrong with it. Calls no cloud."""
    document = read_document(file, cluster=True)
    with document.located():
        prepare.check(document.data)
    cluster: Config = document.data
    return cluster


def probe(cluster: Config) -> int:
    """Try the cloud's credentials by counting the cluster's machines. Creates nothing."""
    return len(prepare.cloud_of(prepare.outline(cluster)).instances())


def up(file: File, *, restart: bool = True, progress: Progress | None = None) -> connection.Connection:
    cluster = check(file)
    prepare.check_this_machine(cluster["provider"]["cloud"])
    prepare.check_local_paths(cluster)
    storage.refuse_if_wrong(cluster)
    arguments = ["up", "--disable-usage-stats"]
    if not restart:
        arguments.append("--no-restart")
    _run_ray(arguments, cluster, progress)
    return connection.by_name(cluster["cluster_name"])


def down(file: File, *, force: bool = False, progress: Progress | None = None) -> None:
    """End a cluster. Unless forced, it stays up if its actions and its head cannot be saved."""
    _run_ray(["down"], check(file), progress, {FORCE_VARIABLE: "1" if force else ""})


def _run_ray(
    arguments: list[str],
    cluster: Config,
    progress: Progress | None,
    variables: Mapping[str, str] | None = None,
) -> None:
    # A copy, since we read files that Ray's reader would refuse, such as UTF-16.
    with tempfile.NamedTemporaryFile("w", prefix=f"{cluster['cluster_name']}-", suffix=".yaml") as copy:
        yaml.safe_dump(cluster, copy, sort_keys=False)
        copy.flush()
        # -P: a folder called ray or rayfleet where the user stands must not be imported.
        command = [sys.executable, "-P", "-u", "-m", "ray.scripts.scripts", *arguments, "--yes", copy.name]
        with subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            env={**os.environ, **(variables or {})},
        ) as ray:
            assert ray.stdout is not None
            try:
                last_lines = _follow(ray.stdout, progress)
            except BaseException:
                _interrupt(ray, _UNDOING_SECONDS if arguments == ["down"] else 0)
                raise
    if ray.returncode:
        raise _failure(arguments[0], last_lines)


def _interrupt(ray: "subprocess.Popen[str]", patience: float) -> None:
    """End Ray's command. A Ctrl-C has reached it too, and it may be making the head usable again."""
    try:
        ray.communicate(timeout=patience)
    except subprocess.TimeoutExpired:
        pass
    finally:
        ray.terminate()


def _follow(output: Iterable[str], progress: Progress | None) -> list[str]:
    """Read Ray's output to its end, and return its last lines. Our own messages are shown once each."""
    last_lines: collections.deque[str] = collections.deque(maxlen=_LINES_SHOWN)
    shown = set()
    for raw in output:
        line = _LOG_PREFIX.sub("", _COLOUR.sub("", raw)).rstrip()
        if ours := _OUR_MESSAGE.search(line):
            if ours[0] not in shown:
                print(ours[0].removeprefix(NOTE), file=sys.stderr)
            shown.add(ours[0])
        elif line:
            if PROGRESS not in line:
                last_lines.append(line)
            if progress:
                progress(line)
    return list(last_lines)


def _failure(verb: str, last_lines: list[str]) -> FleetError:
    """Pick the provider's own message out of Ray's last lines, or else give them all."""
    output = "\n".join(last_lines)
    ours = re.search(r"^Error: (?!Failed to setup head)(.*)\Z", output, re.MULTILINE | re.DOTALL)
    cause = ours[1] if ours and len(ours[1].splitlines()) < 12 else f"It ended with:\n{output}"
    if FORCE_VARIABLE in cause:  # it already says what is left, and what to do
        return FleetError(cause)
    advice = "Machines may be running: fix this and try again, or run `rayfleet down FILE`."
    return FleetError(f"`ray {verb}` failed. {cause}\n{advice}")
