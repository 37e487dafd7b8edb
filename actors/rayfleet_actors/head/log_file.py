"""The scheduler's own log: its decisions and its faults, in one file that outlasts its restarts."""

import logging
import time
from logging.handlers import RotatingFileHandler
from pathlib import Path

LOG_FILE = "scheduler.log"  # in the head's state folder
_FILE_BYTES = 8 * 2**20
_OLDER_FILES = 3


def keep_log(state: Path) -> None:
    """Write all from `info` up to the file. Warnings also go to stderr, and so to Ray's logs."""
    file = RotatingFileHandler(
        state / LOG_FILE,
        maxBytes=_FILE_BYTES,
        backupCount=_OLDER_FILES,
        encoding="utf-8",
        errors="backslashreplace",
        delay=True,  # a full disk must not keep the scheduler from starting and saying so
    )
    formatter = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    formatter.converter = time.gmtime
    file.setFormatter(formatter)
    ours = logging.getLogger("rayfleet_actors")
    ours.setLevel(logging.INFO)
    ours.addHandler(file)

    stderr = logging.StreamHandler()
    stderr.setLevel(logging.WARNING)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s", handlers=[stderr])
