"""The environment that asks each framework to stay within a slice."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

_LARGE_CARD_MIB = 30 * 1024
_FIRST_TORCH_WITH_A_CAP = (2, 10)
_TORCH_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # it reads the first that is set
_JAX_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")  # both at once is an error
_INTERPRETER = re.compile(r"python[0-9.]*|torchrun|accelerate|deepspeed")


def cap_environment(
    shares: Sequence[tuple[int, int]], env: Mapping[str, str], torch: str | None
) -> dict[str, str]:
    """Return what to add to `env`, given each slice's MiB and its card's. The user's own settings stand."""
    fraction = _fraction(shares)
    caps = {
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": ",".join(f"{n}={mib}MB" for n, (mib, _) in enumerate(shares)),
    }
    if not any(name in env for name in _JAX_VARIABLES):
        caps[_JAX_VARIABLES[0]] = fraction
    caps = {name: value for name, value in caps.items() if name not in env}

    options = next((env[name] for name in _TORCH_VARIABLES if name in env), "").strip(", ")
    if _release(torch) >= _FIRST_TORCH_WITH_A_CAP and "per_process_memory_fraction" not in options:
        caps[_TORCH_VARIABLES[0]] = f"{options},per_process_memory_fraction:{fraction}".lstrip(",")
    return caps


def _fraction(shares: Sequence[tuple[int, int]]) -> str:
    """Return the part of a card that a framework may take, rounded down to four places."""
    fractions = []
    for mib, total in shares:
        allowed = max(mib - _context_mib(total), mib // 2, 1)
        fractions.append(allowed * 10_000 // total / 10_000)
    # One fraction serves all cards; the smallest would deny an action memory that it was given.
    return f"{min(1.0, max(1e-4, *fractions)):.4f}"


def _context_mib(card_mib: int) -> int:
    """Return the room for CUDA's context and libraries, which no cap covers and larger cards need more of."""
    return 1024 if card_mib >= _LARGE_CARD_MIB else 512


def _release(version: str | None) -> tuple[int, int]:
    match = re.match(r"([0-9]{1,4})\.([0-9]{1,4})(\.0(a|b|\.dev))?", version or "")
    if not match:
        return (0, 0)
    # A build from before a release may lack that release's options.
    return int(match[1]), int(match[2]) - bool(match[3])


def installed_torch(command: str | Sequence[str], env: Mapping[str, str], workdir: Path) -> str | None:
    """Find the version of PyTorch that a process's command will import, where that is certain.

    An older PyTorch refuses to start on an option that it does not know, so a guess would do harm.
    """
    program = _interpreter(command, env, workdir)
    if program is None:
        return None
    ahead = [workdir / part for part in env.get("PYTHONPATH", "").split(os.pathsep) if part]
    prefix = Path(program).parent.parent
    if not (prefix / "pyvenv.cfg").exists():
        ahead += Path(env.get("HOME", "/")).glob(".local/lib/python3*/site-packages")
    folders = [*ahead, *prefix.glob("lib/python3*/site-packages")]
    found = [info.stem.removeprefix("torch-") for each in folders for info in each.glob("torch-*.dist-info")]
    return min(found, key=_release, default=None)


def _interpreter(command: str | Sequence[str], env: Mapping[str, str], workdir: Path) -> str | None:
    """Find the program of a command that is plainly one run of Python."""
    if isinstance(command, str):
        if re.search(r"[;&|`\n]|\$\(", command):
            return None
        try:
            command = shlex.split(command)
        except ValueError:
            return None
    if not command or not _INTERPRETER.fullmatch(os.path.basename(command[0])):
        return None
    name = str(workdir / command[0]) if "/" in command[0] else command[0]
    return shutil.which(name, path=env.get("PATH"))
