"""Fits the variables that keep a worker to its lease to those that Ray has it inherit."""

import os
from collections.abc import Mapping

_LIBRARY = "librayfleet-"  # how the name of the preloaded library begins
_JAX_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_OLDER_JAX_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"  # both at once is an error
_FRAMEWORKS_OWN = ("XLA_", "TF_", "CUDA_MPS_")


def beside(limits: Mapping[str, str], inherited: Mapping[str, str]) -> dict[str, str]:
    """Give the variables to lay over the inherited ones. Paths are joined, and a user's own caps stand."""
    variables = dict(limits)
    if "RAYFLEET_LEASE_FILE" not in inherited:  # or those settings are another lease's
        own = {_JAX_FRACTION if name == _OLDER_JAX_FRACTION else name for name in inherited}
        for name in own:
            if name.startswith(_FRAMEWORKS_OWN):
                variables.pop(name, None)
    if "PYTHONPATH" in variables and inherited.get("PYTHONPATH"):
        hook = variables["PYTHONPATH"].split(":")[0]
        variables["PYTHONPATH"] = f"{hook}:{inherited['PYTHONPATH']}"
    if "LD_PRELOAD" in inherited:
        theirs = [each for each in _libraries(inherited) if not _is_ours(each)]
        ours = [each for each in _libraries(limits) if _is_ours(each)]
        variables["LD_PRELOAD"] = ":".join([*theirs, *ours])
    return variables


def _libraries(variables: Mapping[str, str]) -> list[str]:
    return variables.get("LD_PRELOAD", "").replace(":", " ").split()


def _is_ours(library: str) -> bool:
    return os.path.basename(library).startswith(_LIBRARY)
