"""Reads a line of `requirements`, in pip's format, so that its mistakes are found before a node is rented."""

import optparse
import posixpath
import re
import shlex
from functools import cache, lru_cache
from typing import NamedTuple, NoReturn
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement

from rayfleet.errors import InvalidInput

MOST_LINES = 5000
_MOST_OPTION_WORDS = 50  # in one line, beside its hashes

_SWITCHES = ("--no-index", "--pre", "--prefer-binary", "--require-hashes", "--no-require-hashes")
_WITH_A_VALUE = (
    "--extra-index-url",
    "--trusted-host",
    "--no-binary",
    "--only-binary",
    "--all-releases",
    "--only-final",
    "--use-feature",
    "--hash",
    "--global-option",
    "--install-option",
    "--pypi-url",
)
_WITH_A_LETTER = {
    "--index-url": "-i",
    "--config-settings": "-C",
    "--requirement": "-r",
    "--constraint": "-c",
    "--editable": "-e",
    "--find-links": "-f",
}
_WITH_A_PATH = ("requirement", "constraint", "editable", "find_links")
_OF_ONE_PACKAGE = ("editable", "config-settings")

_COMMENT = re.compile(r"(^|\s)#.*")
_HASH = re.compile(r"--hash[= ]\w+:\w+")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://|(git|hg|svn|bzr)\+")
_NAME_AT = re.compile(r"[\w.-]++\s*+(\[[^\]]*\])?\s*+@\s*")
_CONDAS_BUILD = re.compile(r"@ file:///(croot|opt/conda/conda-bld|home/conda/feedstock_root)/")
_ARCHIVES = (".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz", ".tar.xz", ".txz")
_LISTS = (".txt", ".in")
_PROJECT = re.compile(
    r"(?![-#]|.*(?:://| @ ))((?:.*[/\\])?(?:pyproject\.toml|uv\.lock))(?:\[([\w.,\s-]*)\])?"
)
# Packages such as ruamel.yaml have these endings too.
_FILE_ENDINGS = (".lock", ".toml", ".yml", ".yaml", ".pip", ".cfg")
_FILE_STEMS = re.compile(
    r"(?i).*/|.*requirements|(environment|env|conda|pyproject|uv|poetry|pdm|pylock|pixi)\b"
)
_OF_OTHER_TOOLS = {
    r"pyproject\.toml|uv\.lock": "cannot be included in a list; give it as an entry of its own, without -r",
    r".*\.ya?ml": "is conda's, and uv installs here; list its packages for pip, or put them in an image",
    r"poetry\.lock": "is Poetry's; run `poetry export -o requirements.txt`, and give that file",
    r"pdm\.lock": "is PDM's; run `pdm export -o requirements.txt`, and give that file",
    r"Pipfile(\.lock)?": "is Pipenv's; run `pipenv requirements > requirements.txt`, and give that file",
    r"setup\.(py|cfg)": "builds a package; give its folder, such as `.`, and send that as code",
    r".*\.toml|pixi\.lock": "is not a list for pip; export it as requirements.txt, and give that file",
}


class Local(NamedTuple):
    """A file or folder that an installation reads."""

    path: str
    role: str  # package, editable, find_links, constraint, requirement or project


class ProjectEntry(NamedTuple):
    """An entry such as `uv.lock` or `app/pyproject.toml[cuda]`."""

    path: str
    extras: tuple[str, ...]

    @property
    def is_lock(self) -> bool:
        return self.path.endswith("uv.lock")

    def __str__(self) -> str:
        return f"{self.path}[{','.join(self.extras)}]" if self.extras else self.path


class Line(NamedTuple):
    package: str  # empty on a line of options
    hashes: list[str]  # each as an option
    options: dict[str, list[str]]  # by pip's long names, such as `find-links`; a switch has the value `1`


def project_entry(entry: str) -> ProjectEntry | None:
    match = _PROJECT.fullmatch(entry)
    return ProjectEntry(match[1], tuple(re.findall(r"[\w.-]+", match[2] or ""))) if match else None


def logical_lines(text: str) -> list[tuple[int, str]]:
    """Join continued lines, and drop comments and empty lines, as pip does. Each has its line's number."""
    lines = []
    begun: list[str] = []
    for number, line in enumerate([*text.splitlines(), ""], start=1):
        if line.endswith("\\") and not line.lstrip().startswith("#"):
            begun.append(line[:-1])
            continue
        if whole := _COMMENT.sub("", " ".join([*begun, line])).strip():
            lines.append((number - len(begun), whole))
        begun = []
    return lines


def names_a_list(entry: str) -> bool:
    """Say whether an entry is, by its name alone, a file of requirements and not one of them."""
    if entry.startswith(("-", "#")) or "://" in entry or " #" in entry:
        return False
    if entry.lower().endswith(_LISTS) or re.fullmatch(r"(.*/)?(Pipfile(\.lock)?|setup\.(py|cfg))", entry):
        return True
    return entry.lower().endswith(_FILE_ENDINGS) and bool(_FILE_STEMS.match(entry))


def refuse_other_tools(path: str) -> None:
    name = posixpath.basename(path)
    for pattern, why in _OF_OTHER_TOOLS.items():
        if re.fullmatch(pattern, name):
            raise InvalidInput(f"{name[:100]} {why}")


@lru_cache(maxsize=16)  # the actions of a sweep have the same list
def check_requirements(entries: tuple[str, ...]) -> None:
    lines = [line for entry in entries for _, line in logical_lines(entry)]
    if len(lines) > MOST_LINES:
        raise InvalidInput(f"has over {MOST_LINES:,} lines; is it the right file?")
    for line in lines:
        read_line(line)
    if len(set(filter(project_entry, lines))) > 1:
        raise InvalidInput("names several files of projects; give one uv.lock or one pyproject.toml")


def read_line(line: str) -> tuple[Local, ...]:
    """Give the local paths that a line names. Raises InvalidInput if pip would refuse the line."""
    if project := project_entry(line):
        return (Local(project.path, "project"),)
    if names_a_list(line):
        refuse_other_tools(line)
        return (Local(line, "requirement"),)
    if re.match(r"(pip3?|conda|uv) +(pip +)?install\b", line):
        raise InvalidInput(f"{line[:60]!r} is a command; give only its packages, one in each entry")
    package, _, options = split_line(line)
    found = _paths_in(options)
    if path := package and _read_package(package):
        found.append(Local(path, "package"))
    # Variables are filled in on the node.
    return tuple(local for local in found if "${" not in local.path)


def split_line(line: str) -> Line:
    """Part a line's package from its options. Raises InvalidInput if pip would refuse those."""
    package, *rest = re.split(r"(?:^| )(?=-)", line, maxsplit=1)
    text = rest[0] if rest else ""
    options = _read_options(text) if text else {}
    hashes = [*_HASH.findall(text), *(f"--hash={quoted}" for quoted in options.pop("hash", ()))]
    if package or "editable" in options:
        # As in `torch --index-url …`, pip ignores an option of the whole list on a package's line.
        options = {name: values for name, values in options.items() if name in _OF_ONE_PACKAGE}
    return Line(package.strip(), hashes, options)


def _read_package(text: str) -> str | None:
    if _CONDAS_BUILD.search(text):
        raise InvalidInput(
            f"{text[:40]!r} names the folder in which conda built it; write the list with "
            "`pip list --format=freeze`"
        )
    if named := _NAME_AT.match(text):
        return path_of(text[named.end() :].partition(" ")[0]) if "file:" in text else None
    place = text.partition(";")[0].strip()
    is_path = place.startswith((".", "file:")) or "/" in place or _without_extras(place).endswith(_ARCHIVES)
    if is_path or _URL.match(text):
        return path_of(place)
    if "${" not in text:
        _check_package(text)
    return None


def _check_package(text: str) -> None:
    try:
        # Before 24.1, pip took such versions as in `>=1.8.*` and `>=1.8+cu111`, and images still have it.
        Requirement(re.sub(r"(?<=[0-9])(\.\*|\+[\w.]+)", "", text))
    except (InvalidRequirement, RecursionError):
        raise InvalidInput(f"{text[:60]!r} is not a requirement; {_advice_on(text)}") from None


def _advice_on(text: str) -> str:
    if re.match(r"[\w.-]+ ?=[^=]", text):
        return "pip pins a version with ==, where conda has ="
    if re.match(r"[\w.-]+[ ,]+[A-Za-z]", text):
        return "give each package a line, an entry or a flag of its own"
    return "write it like torch, torch==2.4.0 or torch>=2,<3"


def path_of(place: str) -> str | None:
    """Give the path of a place for pip, unless it is on another machine."""
    if place.startswith("file:"):
        return unquote(re.sub(r"^file:(//(localhost)?)?|#.*", "", _without_extras(place)))
    return None if _URL.match(place) else _without_extras(place)


def _without_extras(place: str) -> str:
    return re.sub(r"\[[^\[\]]*\]$", "", place)


def _read_options(text: str) -> dict[str, list[str]]:
    try:
        words = shlex.split(_HASH.sub("", text))
        if len(words) > _MOST_OPTION_WORDS:
            raise ValueError(f"its options are over {_MOST_OPTION_WORDS} words")
        given, _ = _parser().parse_args(words)
    except ValueError as error:
        if unknown := re.fullmatch(r"no such option: (.*)", str(error)):
            raise InvalidInput(
                f"pip takes no {unknown[1][:40]} in a list of requirements; remove it, "
                "or give it in env, as PIP_NO_DEPS=1 gives --no-deps"
            ) from None
        raise InvalidInput(f"{text[:60]!r} cannot be read ({error}); mend it") from None
    return {name.replace("_", "-"): values for name, values in vars(given).items() if values}


def _paths_in(options: dict[str, list[str]]) -> list[Local]:
    for included in options.get("requirement", ()):
        refuse_other_tools(included)
    places = [(place, role) for role in _WITH_A_PATH for place in options.get(role.replace("_", "-"), ())]
    return [Local(path, role) for place, role in places if (path := path_of(place))]


class _Options(optparse.OptionParser):
    """pip's own kind of parser. argparse would refuse a value that begins with a dash."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


@cache
def _parser() -> _Options:
    """Make a parser of the options that pip takes in a file."""
    parser = _Options(add_help_option=False)
    for name in _SWITCHES:
        parser.add_option(name, action="append_const", const="1")
    for name in _WITH_A_VALUE:
        parser.add_option(name, action="append")
    for name, letter in _WITH_A_LETTER.items():
        parser.add_option(name, letter, action="append")
    return parser
