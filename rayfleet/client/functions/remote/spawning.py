"""Lets a process that multiprocessing starts afresh find the functions and classes of the client's script.

Such a process would run the script again, which a worker does not have. It gets a main module instead that
loads, when a name is first asked for, the pickle in which the client sent it. These files are in a folder
that exists only once such a process has been started.
"""

import hashlib
import os
import pickle
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from multiprocessing import spawn
from pathlib import Path
from typing import Any

from .pickling import load_from_client
from .wire import Part

_MAIN = "_rayfleet_main"
_MAIN_SOURCE = "from {module} import Finder\n__getattr__ = Finder({folder!r}).find\ndel Finder\n"
_INITIALIZER = "<initializer>"  # among the names, that of its pickle


def new_folder() -> Path:
    """Choose a folder's name, without making it."""
    return Path(os.environ.get("TMPDIR") or "/tmp", f"rayfleet-{os.urandom(16).hex()}").absolute()


class Definitions:
    """The runner's side. It notes the pickles of the initializer and of the running call."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._of_initializer: list[tuple[Sequence[Part], list[str]]] = []
        self._of_call: list[tuple[Sequence[Part], list[str]]] = []
        self._writing = threading.Lock()
        os.register_at_fork(after_in_child=self._renew_lock)  # type: ignore[attr-defined, unused-ignore]
        prepare = spawn.get_preparation_data

        def prepare_with_files(name: str) -> dict[str, Any]:
            self._write_all()
            return _with_our_main(prepare(name), folder)

        spawn.get_preparation_data = prepare_with_files

    def _renew_lock(self) -> None:
        self._writing = threading.Lock()

    def load(self, parts: Sequence[Part], is_initializer: bool = False) -> Any:
        value, names = load_from_client(parts)
        if is_initializer:
            self._of_initializer.append((parts, [*names, _INITIALIZER]))
        elif names:
            self._of_call.append((parts, names))
        # A process that an earlier call has started may be given this one's functions.
        if self._folder.exists() and not all(_file_of(self._folder, name).exists() for name in names):
            self._write_all()
        return value

    def end_call(self) -> None:
        self._of_call = []

    def _write_all(self) -> None:
        with self._writing:
            if not self._folder.exists():
                _write_modules(self._folder)
            for unwritten in (self._of_initializer, self._of_call):
                while unwritten:
                    _write_pickle(self._folder, *unwritten[0])
                    del unwritten[0]


class Finder:
    """The side of a process that was started afresh."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._has_loaded = False
        self._loading = threading.RLock()
        prepare = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: _with_our_main(prepare(name), self._folder)

    def find(self, name: str) -> Any:
        main = vars(sys.modules["__main__"])
        with self._loading:
            if name not in main and _file_of(self._folder, name).exists():
                present = {key: value for key, value in main.items() if not key.startswith("__")}
                self._load(name)
                main.update(present)  # so that what this process has assigned stays
        if name not in main:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return main[name]

    def _load(self, name: str) -> None:
        files = [_file_of(self._folder, name)]
        initializer = _file_of(self._folder, _INITIALIZER)
        if not self._has_loaded and initializer.exists() and not initializer.samefile(files[0]):
            files.insert(0, initializer)  # as a call comes without what that has brought
        self._has_loaded = True
        for file in files:
            with file.open("rb") as content:
                load_from_client(pickle.load(content))


def _with_our_main(preparation: dict[str, Any], folder: Path) -> dict[str, Any]:
    preparation.pop("init_main_from_path", None)
    return preparation | {"init_main_from_name": _MAIN, "sys_path": [str(folder), *preparation["sys_path"]]}


def _file_of(folder: Path, name: str) -> Path:
    return folder / hashlib.sha256(name.encode()).hexdigest()


def _write_modules(folder: Path) -> None:
    """Make the folder, whole or not at all, as a forked process may be doing the same."""
    loader: Any = sys.modules[__name__].__loader__
    main = _MAIN_SOURCE.format(module=__name__, folder=str(folder))
    files = {f"{_MAIN}.py": main}
    for module, source in loader.sources.items():
        package, _, inner = module.partition(".")
        files[f"{package}/{inner or '__init__'}.py"] = source
    draft = Path(tempfile.mkdtemp(prefix=folder.name, dir=folder.parent))
    try:
        for path, source in files.items():
            (draft / path).parent.mkdir(exist_ok=True)
            (draft / path).write_text(source, "utf-8")
        with suppress(OSError):
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_pickle(folder: Path, parts: Sequence[Part], names: Iterable[str]) -> None:
    """Link one file under each name, so that it goes when later ones have taken them all."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        pickle.dump([pickle.PickleBuffer(part) for part in parts], file, protocol=5)
        file.flush()
        link = f"{file.name}.link"
        for name in names:
            os.link(file.name, link)
            os.replace(link, _file_of(folder, name))
