"""Checks that the files which an action names will be in its working folder."""

import os
import posixpath
import re
import stat
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from rayfleet.errors import InvalidInput
from rayfleet.specs.cautions import Caution
from rayfleet.storage.platforms import KEEPS_MODES, mode_of, slashed

_INTERPRETER = re.compile(r"python[0-9.]*|bash|sh")
_A_FILE = re.compile(r"\w[\w./-]*\.py|\./[\w./-]+")  # bash looks for `run.sh` on the PATH too
_PLAIN_LINE = re.compile(r"[\w ./=:,@+-]{1,1000}")
_LONGEST_FIRST_LINE = 4096


class Wanted(NamedTuple):
    field: str
    typed: str
    path: str  # from the top of the code


def check_in_code(fields: Mapping[str, Any], code: Path, sent: Collection[str]) -> None:
    """Refuse an action that needs what is not among the `sent` paths of its code."""
    root = code.resolve()
    for field, typed, path in _wanted(fields):
        place = root / path
        if path == "." or path in sent or _real_path_in(root, place) in sent:
            continue
        if path.split("/")[0] == "..":
            fix = "is outside the code; send a folder above both as code"
        elif os.path.lexists(place):
            line = f"!{_first_left_out(path, sent)}"
            fix = f"is left out of the code; to send it, put the line {line} in .rayfleetignore"
        else:
            fix = f"is not in the code, as there is no {place}; check the path"
        raise InvalidInput(f"{field}: {typed} {fix}")
    _check_start(fields, root)


def _real_path_in(root: Path, place: Path) -> str | None:
    real = Path(os.path.realpath(place))
    return real.relative_to(root).as_posix() if real.is_relative_to(root) else None


def _first_left_out(path: str, sent: Collection[str]) -> str:
    """Give the path or its topmost folder that is not sent, as no pattern reaches into such a folder."""
    steps = accumulate(path.split("/"), posixpath.join)
    return next(step for step in steps if step not in sent)


def check_without_code(fields: Mapping[str, Any], cloud: Callable[[], str]) -> None:
    """Refuse relative paths in an empty folder. On the local cloud, a process runs in its submitter's."""
    if fields.get("kind"):  # which may bring code
        return
    for field, typed, _ in _wanted(fields):
        if not fields.get("image") and _is_this_machine(cloud):
            return
        message = f"{field}: {typed} will not be on the node; send its folder as code, such as with --code ."
        if field in ("workdir", "requirements"):
            raise InvalidInput(message)
        warnings.warn(message, Caution, stacklevel=1)  # a dry run is often typed without its code


def warn_of_own_paths(fields: Mapping[str, Any], cloud: Callable[[], str]) -> None:
    """Point out a requirement at an absolute path of this machine. A node has it only on a shared disk."""
    paths = (path for path in _pips_paths(fields) if os.path.isabs(path) and os.path.exists(path))
    path = next(paths, None)
    if path and (fields.get("image") or not _is_this_machine(cloud)):
        message = f"requirements: {path} is not sent to the node; unless it is there, put it in the code"
        warnings.warn(message, Caution, stacklevel=1)


def _is_this_machine(cloud: Callable[[], str]) -> bool:
    return sys.platform == "linux" and cloud() == "local"


def relative_to_code(fields: dict[str, Any], code: Path) -> None:
    """Respell the requirements' absolute paths into the code, which is elsewhere on the node."""
    from rayfleet.client.requirements import with_path

    start = _pip_folder(fields)
    if start is None:
        return
    root = os.path.abspath(code)
    lines = fields["requirements"]
    for index, path, _ in _located(tuple(map(str, lines))):
        if Path(path).is_relative_to(root):
            inside = slashed(os.path.relpath(path, os.path.join(root, start)))
            lines[index] = with_path(lines[index], path, inside if inside == "." else f"./{inside}")
        elif slashed(path) != path:
            lines[index] = with_path(lines[index], path, slashed(path))


def _wanted(fields: Mapping[str, Any]) -> Iterator[Wanted]:
    """List the relative paths without which the action is sure to fail."""
    workdir = _workdir(fields)
    is_process = not fields.get("image") and not fields.get("kind")  # Docker makes a missing folder
    if is_process and workdir and workdir != ".":
        yield Wanted("workdir", workdir, workdir)
    start = _pip_folder(fields)
    if start is not None:
        yield from _from(start, "requirements", _pips_paths(fields, needed=True), fields)
    if workdir and not fields.get("resume_from"):
        yield from _from(workdir, _program_field(fields), _program_files(_plain_words(fields)), fields)


def _from(start: str, field: str, paths: list[str], fields: Mapping[str, Any]) -> Iterator[Wanted]:
    inputs = fields.get("inputs")
    names = [str(name) for name in inputs] if isinstance(inputs, Mapping) else []
    for path in paths:
        is_input = any(Path(path).is_relative_to(name) or Path(name).is_relative_to(path) for name in names)
        if not is_input and not path.startswith(("/", "~")):
            yield Wanted(field, path, posixpath.normpath(posixpath.join(start, path)))


def _workdir(fields: Mapping[str, Any]) -> str | None:
    """Give the working folder from the top of the code, or None if it is elsewhere on the node."""
    workdir = str(fields.get("workdir") or ".")
    return None if workdir.startswith(("/", "~")) else posixpath.normpath(workdir)


def _pip_folder(fields: Mapping[str, Any]) -> str | None:
    """Say where in the code pip runs, if that is known. For an image it is the top."""
    if fields.get("image"):
        return "."
    return None if fields.get("kind") and fields.get("workdir") else _workdir(fields)


def _pips_paths(fields: Mapping[str, Any], needed: bool = False) -> list[str]:
    """List the requirements' local paths. pip only warns of missing links, so those are not `needed`."""
    lines = fields.get("requirements")
    found = _located(tuple(map(str, lines))) if isinstance(lines, list) else []
    return [path for _, path, role in found if not (needed and role == "find_links")]


@lru_cache(maxsize=16)  # the actions of a sweep have the same list
def _located(entries: tuple[str, ...]) -> list[tuple[int, str, str]]:
    """Give each local path of the requirements, after its entry's index and before its role."""
    from rayfleet.specs.requirements import logical_lines, read_line

    found: list[tuple[int, str, str]] = []
    for index, entry in enumerate(entries):
        with suppress(InvalidInput):  # the scheduler says where the mistake stands
            found += [(index, *local) for _, line in logical_lines(entry) for local in read_line(line)]
    return found


def _plain_words(fields: Mapping[str, Any]) -> list[str]:
    """Give the words of a process's program, unless it takes a shell to tell what they are."""
    command = fields.get("script") or fields.get("command")
    if fields.get("image") or fields.get("kind"):  # an entry point may go anywhere
        return []
    if isinstance(command, str):
        return command.split() if _PLAIN_LINE.fullmatch(command.strip()) else []
    return list(map(str, command)) if isinstance(command, list | tuple) else []


def _program_files(words: list[str]) -> list[str]:
    """Name the file of a command that is `./FILE`, or an interpreter and its file."""
    if not words or not _INTERPRETER.fullmatch(words[0]):
        return [word for word in words[:1] if word.startswith("./")]
    first_argument = [word for word in words[1:3] if word != "-u"][:1]
    return [word for word in first_argument if _A_FILE.fullmatch(word)]


def _check_start(fields: Mapping[str, Any], root: Path) -> None:
    """Check that a program of the code's own can be started as it is named."""
    words = _plain_words(fields)
    workdir = _workdir(fields)
    if not words or workdir is None:
        return
    field = _program_field(fields)
    _warn_of_line_ends(field, words, root / workdir)
    name = words[0]
    if not os.path.isfile(file := root / workdir / name):
        return
    if name.startswith("./") and not mode_of(file, file.stat()) & stat.S_IXUSR:
        fix = "run `chmod +x` on it" if KEEPS_MODES else "begin it with a #! line"
        raise InvalidInput(f"{field}: {name} is not executable; {fix}, or name its interpreter")
    if "/" not in name and name.endswith((".py", ".sh")):
        message = f"{field}: {name} is looked for on the PATH; for the one in the code, write ./{name}"
        warnings.warn(message, Caution, stacklevel=1)


def _warn_of_line_ends(field: str, words: list[str], folder: Path) -> None:
    """Point out a script that Git or an editor has given Windows' line ends, which Linux takes for text."""
    is_for_shell = words[0] in ("bash", "sh")
    names = words[1:2] if is_for_shell else words[:1]
    if not names or posixpath.isabs(names[0]) or not os.path.isfile(folder / names[0]):
        return
    with (folder / names[0]).open("rb") as file:
        first_line = file.readline(_LONGEST_FIRST_LINE)
    if first_line.endswith(b"\r\n") and (is_for_shell or first_line.startswith(b"#!")):
        message = f"{field}: {names[0]} has Windows' line ends, on which it will fail; save it with LF"
        warnings.warn(message, Caution, stacklevel=1)


def _program_field(fields: Mapping[str, Any]) -> str:
    return "script" if fields.get("script") else "command"
