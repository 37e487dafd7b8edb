"""The node's leases on disk: those that may be joined, and those whose processes must keep off the cards."""

import os
from contextlib import suppress
from pathlib import Path

from rayfleet.storage.files import private_folder, replace_file
from rayfleet_actors.agent.supervisor.folders import NodeFolder

MOST_ENDED = 1000


class Register:
    """An open lease has a file of two lines, its tag and its cgroup, which `_rayfleet_lease` reads."""

    def __init__(self, folder: NodeFolder) -> None:
        root = Path(folder.root, "leases-1")  # lines of text, so the format is in the name
        self._open = root / "open"
        self._ended = root / "ended"
        files = sorted(self._ended.glob("*"), key=os.path.getmtime)
        self.ended = dict.fromkeys(file.name for file in files)  # their ids, the oldest first

    def file_of(self, id: str) -> Path:
        return self._open / id

    def open(self, id: str, tag: int, cgroup: str) -> None:
        replace_file(self.file_of(id), f"{tag}\n{cgroup}\n".encode())

    def close(self, id: str) -> None:
        self.ended[id] = None
        with suppress(OSError):  # a full disk must not keep a lease from ending
            self.file_of(id).unlink(missing_ok=True)
            (private_folder(self._ended) / id).touch()
        for oldest in list(self.ended)[:-MOST_ENDED]:
            self.forget(oldest)

    def forget(self, id: str) -> None:
        if id in self.ended:
            del self.ended[id]
            with suppress(OSError):
                (self._ended / id).unlink()
