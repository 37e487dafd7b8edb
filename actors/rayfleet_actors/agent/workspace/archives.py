"""Unpacks the code that users send, without trusting it."""

import os
import shutil
import threading
from typing import IO

from rayfleet.specs.units import MIB, format_mib
from rayfleet.storage import archives
from rayfleet_actors.agent.errors import LaunchFailed

MOST_CODE_BYTES = 20 * 2**30
MOST_CODE_FILES = 1_000_000


def unpack(
    file: IO[bytes],
    folder: str,
    cancelled: threading.Event,
    *,
    most_bytes: int = MOST_CODE_BYTES,
    most_files: int = MOST_CODE_FILES,
) -> None:
    most_bytes = min(most_bytes, shutil.disk_usage(folder).free)
    rules = archives.Rules(most_bytes, most_files, links_may_leave=False, keep_modes=False)
    try:
        archives.unpack(file, folder, rules, cancelled)
    except archives.ArchiveTooLarge:
        cap = format_mib(most_bytes // MIB)
        raise LaunchFailed(f"the archive unpacks to over {cap}, more than a node takes") from None
    except archives.DamagedArchive as error:
        raise LaunchFailed(f"it is not a whole zip or tar archive ({error})") from None
    except archives.BadArchive as error:
        raise LaunchFailed(str(error)) from None


def lift_only_folder(folder: str) -> None:
    """Replace a folder by the one folder in it, if that is all it has, as with GitHub's archives."""
    names = os.listdir(folder)
    if len(names) != 1:
        return
    only = f"{folder}/{names[0]}"
    if os.path.isdir(only) and not os.path.islink(only):
        os.rename(only, f"{folder}.lifted")
        os.replace(f"{folder}.lifted", folder)
