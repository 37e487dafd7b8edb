"""Decides which files of a `code` folder are left out."""

import os
import subprocess
import sys
import unicodedata
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

from pathspec import GitIgnoreSpec

from rayfleet.formats.text import decode
from rayfleet.specs.cautions import Caution
from rayfleet.storage.platforms import slashed

_GITS_FILE = ".gitignore"
_OWN_FILE = ".rayfleetignore"
_GIT_SECONDS = 60
# A hook of Git's has these, and they would lead every question to its repository.
_OF_ONE_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")

_Patterns = tuple[tuple[Path, GitIgnoreSpec], ...]  # each with the folder that it starts from; the last wins


@dataclass(frozen=True)
class Rules:
    """What applies in one folder. In a repository Git decides, and elsewhere the patterns do."""

    patterns: _Patterns = ()  # of both kinds of file
    overrides: _Patterns = ()  # of .rayfleetignore alone
    ignored_by_git: frozenset[Path] | None = None

    @classmethod
    def above(cls, root: Path) -> "Rules":
        """Read the rules of the repository around a folder, unless they ignore the folder itself."""
        top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
        rules = cls(patterns=_read(top, ".git/info/exclude"))
        if root == top:
            return rules
        for folder in reversed([folder for folder in root.parents if folder.is_relative_to(top)]):
            rules = rules._with_files_of(folder)
        rules = replace(rules, ignored_by_git=_ask_git(top, root))
        between = [folder for folder in (root, *root.parents) if top in folder.parents]
        return cls() if any(rules.ignores(folder, is_folder=True) for folder in between) else rules

    def within(self, folder: Path) -> "Rules":
        """Give the rules for what is in a folder."""
        rules = self._with_files_of(folder)
        if (folder / ".git").exists():  # a repository, a worktree or a submodule
            return replace(rules, ignored_by_git=_ask_git(folder, folder))
        return rules

    def beyond_git(self) -> "Rules":
        """Give the rules for the folder behind a link, into which Git does not look."""
        return replace(self, ignored_by_git=None)

    def ignores(self, path: Path, is_folder: bool) -> bool:
        if self.ignored_by_git is None:
            return bool(_verdict(self.patterns, path, is_folder))
        verdict = _verdict(self.overrides, path, is_folder)
        return not self.ignored_by_git.isdisjoint(_spellings(path)) if verdict is None else verdict

    def _with_files_of(self, folder: Path) -> "Rules":
        own = _read(folder, _OWN_FILE)
        patterns = self.patterns + _read(folder, _GITS_FILE) + own
        return replace(self, patterns=patterns, overrides=self.overrides + own)


def _spellings(path: Path) -> list[Path]:
    """List how Git may spell a path. On macOS it composes the accents that the disk has apart."""
    if sys.platform == "darwin":
        return [path, Path(unicodedata.normalize("NFC", str(path)))]
    return [path]


def _ask_git(top: Path, folder: Path) -> frozenset[Path] | None:
    """List what Git ignores in a folder of a repository. A folder stands for all that is in it."""
    status = ["status", "--porcelain", "-z", "--no-renames", "--ignore-submodules=all"]
    listed = ["--ignored=matching", "--untracked-files=all", "--", slashed(os.path.relpath(folder, top))]
    env = {name: value for name, value in os.environ.items() if name not in _OF_ONE_REPOSITORY}
    env["GIT_CEILING_DIRECTORIES"] = str(top.parent)  # past a broken .git, it would answer for another
    try:
        answer = subprocess.run(
            ["git", "--no-optional-locks", "--literal-pathspecs", *status, *listed],
            cwd=top,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        cause = decode(getattr(error, "stderr", None) or str(error).encode()).partition("\n")[0]
        warnings.warn(
            f"code: Git cannot list {top} ({cause}), so .gitignore applies to committed files too",
            Caution,
            stacklevel=1,
        )
        return None
    entries = os.fsdecode(answer.stdout).split("\0")
    return frozenset(top / entry.removeprefix("!! ") for entry in entries if entry.startswith("!! "))


def _read(folder: Path, name: str) -> _Patterns:
    if not os.path.isfile(folder / name):
        return ()
    lines = decode((folder / name).read_bytes()).splitlines()
    return ((folder, GitIgnoreSpec.from_lines(filter(_is_pattern, lines))),)


def _is_pattern(line: str) -> bool:
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:  # Git passes over these too
        return False
    return True


def _verdict(patterns: _Patterns, path: Path, is_folder: bool) -> bool | None:
    """Say whether the patterns ignore a path, or None if none of them matches it."""
    ending = "/" if is_folder else ""
    for base, spec in reversed(patterns):
        if base != path and path.is_relative_to(base):
            verdict = spec.check_file(path.relative_to(base).as_posix() + ending).include
            if verdict is not None:
                return verdict
    return None
