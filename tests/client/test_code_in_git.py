"""In a repository, `code` is what the real Git sees."""

import os
import random
import re
import subprocess
from functools import partial

import pytest

from rayfleet.client.code import send_code
from rayfleet.client.code_paths import check_in_code
from rayfleet.errors import InvalidInput
from rayfleet.specs.cautions import Caution


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    (tmp_path / "excludes").write_text("*.swp")
    settings = f"[core]\nexcludesFile={tmp_path}/excludes\n[user]\nname=t\nemail=t@test\n"
    (tmp_path / "gitconfig").write_text(settings + '[protocol "file"]\nallow=always\n')
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))


def git(folder, *words):
    return subprocess.check_output(["git", *words], cwd=folder, text=True, stderr=subprocess.DEVNULL)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def repository(folder, committed):
    write(folder, committed)
    git(folder, "init")
    git(folder, "add", "--force", ".")
    git(folder, "commit", "-m", "first")
    return folder


def sent(folder):
    names = set()
    send_code(None, folder, names.update)
    return sorted(name for name in names if (folder / name).is_file() and ".git" not in name)


def test_a_committed_file_is_sent_whatever_ignores_it_and_no_other_ignored_one_is(tmp_path):
    committed = {".gitignore": "data/\n*.json", "data/load.py": "", "é [1].json": "", "gone.py": ""}
    top = repository(tmp_path / "top", committed)
    write(top, dict.fromkeys(["data/big", "run.json", "a.swp", "mine", "new.py"], ""))
    write(top, {".git/info/exclude": "mine"})
    (top / "gone.py").unlink()

    assert sent(top) == ["data/load.py", "new.py", "é [1].json"]
    assert sent(top / "data") == ["load.py"]


def test_a_submodule_and_a_worktree_follow_their_own_rules(tmp_path, monkeypatch):
    library = repository(tmp_path / "library", {".gitignore": "*.o", "kept.o": ""})
    top = repository(tmp_path / "top", {".gitignore": "*.json", "a.json": ""})
    git(top, "worktree", "add", "../tree")
    git(top, "submodule", "add", str(library), "lib")
    write(tmp_path, dict.fromkeys(["top/lib/built.o", "top/lib/new.json", "tree/b.json"], ""))
    monkeypatch.setenv("GIT_DIR", str(top / ".git"))  # as in a hook

    assert sent(top) == ["a.json", "lib/kept.o", "lib/new.json"]
    assert sent(tmp_path / "tree") == ["a.json"]


def test_rayfleetignore_overrides_git_both_ways(tmp_path):
    committed = {".gitignore": "*.log\nout/", ".rayfleetignore": "video\n!logs/a.log\n!out/", "video": ""}
    top = repository(tmp_path / "top", committed)
    write(top, dict.fromkeys(["logs/a.log", "logs/b.log", "out/deep/model"], ""))

    assert sent(top) == [".rayfleetignore", "logs/a.log", "out/deep/model"]


def test_an_ignored_folder_is_sent_when_asked_for_but_not_through_a_link(tmp_path):
    top = repository(tmp_path / "top", {".gitignore": "build/\ndata/\n*.pt"})
    write(tmp_path, dict.fromkeys(["top/build/app/main.py", "far/a.py", "far/a.pt"], ""))
    os.symlink("../far", top / "data")
    os.symlink("../far", top / "lib")

    assert sent(top / "build/app") == ["main.py"]
    assert sent(top) == ["lib/a.py"]


def test_without_git_the_patterns_apply_with_a_warning(tmp_path, monkeypatch):
    top = repository(tmp_path / "top", {".gitignore": "*.json", "a.json": "", "a.py": ""})
    monkeypatch.setenv("PATH", "/nowhere")

    with pytest.warns(Caution, match="Git cannot list"):
        assert sent(top) == ["a.py"]


@pytest.mark.parametrize("seed", range(12))
def test_any_tree_is_sent_as_git_lists_it(tmp_path, seed):
    dice = random.Random(seed)
    patterns = ["a/", "b", "/a/b/", "*.x", "!f.x", "!b/", "a/*", "!a/b", "**/g.y", "*"]

    def some_files():
        folders = ("/".join(dice.choices("ab", k=dice.randint(0, 3))) for _ in range(8))
        return {os.path.join(folder, dice.choice(["f.x", "g.y", "h"])): "" for folder in folders}

    rules = {name: "\n".join(dice.sample(patterns, 3)) for name in (".gitignore", "a/.gitignore")}
    top = repository(tmp_path / "top", some_files() | rules)
    write(top, some_files() | some_files())

    for folder in (top, top / "a"):
        seen = git(folder, "ls-files", "--cached", "--others", "--exclude-standard").split()
        assert sent(folder) == sorted(name for name in seen if ".git" not in name)


@pytest.mark.parametrize("ignored", ["*.whl", "dist/", "cpu"])
def test_the_line_that_a_refusal_advises_gets_the_file_sent(tmp_path, ignored):
    top = repository(tmp_path / "top", {".gitignore": ignored})
    write(top, {"dist/cpu/a.whl": ""})
    check = partial(check_in_code, {"requirements": ["dist/cpu/a.whl"]}, top)
    with pytest.raises(InvalidInput) as refusal:
        send_code(None, top, check)

    write(top, {".rayfleetignore": re.search(r"the line (\S+) in", str(refusal.value))[1]})

    assert "dist/cpu/a.whl" in sent(top)
