"""`requirements`, installed by pip once per content and node."""

import hashlib
import json
import os
import posixpath
import re
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from rayfleet.formats.text import decode
from rayfleet.specs.requirements import names_a_list
from rayfleet.specs.units import MIB
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.launchers import environment
from rayfleet_actors.agent.launchers.launcher import Job, Stream
from rayfleet_actors.agent.launchers.local_packages import local_contents
from rayfleet_actors.agent.launchers.streams import run_to_end
from rayfleet_actors.agent.threads import on_own_thread
from rayfleet_actors.agent.urls.code import read_small
from rayfleet_actors.agent.workspace.cache import Cache

PIP_INSTALL = ["-m", "pip", "install", "--no-input", "--disable-pip-version-check", "-r"]
_LISTS_URL = re.compile(
    r"(?:-r\s*|--requirement[=\s]+)(https?://\S+)|(https?://[^\s?#]+\.(?:txt|in|lock)(?:\?\S*)?)"
)
_OTHER_FILE = re.compile(r"(-[rc]\s*|--(?:requirement|constraint)[=\s]+)(\S+)")
# The environment sees the packages of the Python that it was made from, so PyTorch is not installed twice.
_MAKE_ENVIRONMENT = """
import glob, importlib.util, site, sys, venv
venv.create(sys.argv[1], symlinks=True, with_pip=not importlib.util.find_spec("pip"))
packages = glob.glob(glob.escape(sys.argv[1]) + "/lib/*/site-packages")[0]
with open(packages + "/rayfleet-base.pth", "w") as file:
    for folder in [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages():
        print(f"import site; site.addsitedir({folder!r})", file=file)
"""


class Requirements(NamedTuple):
    text: str
    digest: str


async def resolve(job: Job, base: str, folder: str) -> Requirements:
    """Turn the action's requirements into one file for pip, and a digest of what that would install.

    `base` names what they are installed into, and `folder` is where pip will see the code.
    """
    spec = job.launch.spec
    lines = []
    for given in spec.requirements:
        for entry in given.splitlines():
            lines += await _lines_for(entry.strip(), folder)
    text = "\n".join(lines) + "\n"
    pip_variables = {name: value for name, value in spec.env.items() if name.startswith("PIP_")}
    identity: list[object] = [base, text.replace(folder, "."), pip_variables]
    identity += await on_own_thread(lambda _: local_contents(job, text, folder))
    return Requirements(text, hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32])


async def _lines_for(entry: str, folder: str) -> list[str]:
    """Fetch a list that is given by URL, and make the path of one in the code absolute."""
    if url := _LISTS_URL.fullmatch(entry):
        return decode(await read_small(url[1] or url[2], MIB)).splitlines()
    if names_a_list(entry):
        option, path = "-r ", entry
    elif "://" not in entry and (file := _OTHER_FILE.fullmatch(entry)):
        option, path = file[1], file[2].strip("'\"")
    else:
        return [entry]
    return [option + json.dumps(posixpath.join(folder, path), ensure_ascii=False)]


async def run_step(stream: Stream, given: str = "") -> None:
    code, output = await run_to_end(stream, given.encode())
    if code != 0:
        lines = output.splitlines()
        errors = [line for line in lines if line.lower().startswith("error")] or lines
        raise LaunchFailed(f"requirements: cannot be installed: {' '.join(errors[-4:])}")


async def install_for_process(
    job: Job, cache: Cache, run: Callable[[list[str], dict[str, str], str], Awaitable[Stream]]
) -> dict[str, str]:
    """Install the requirements in a virtual environment, and return the variables that select it."""
    env = environment.for_pip(os.environ) | job.env
    workdir = job.facts["workdir"]
    python = shutil.which("python", path=env["PATH"]) or shutil.which("python3", path=env["PATH"])
    if python is None:
        raise LaunchFailed("requirements: there is no python on the action's PATH")
    job.say("installing its requirements")
    wanted = await resolve(job, f"{python} {os.stat(python).st_mtime}", workdir)

    async def fill(folder: str) -> None:
        await run_step(await run([python, "-c", _MAKE_ENVIRONMENT, folder], env, "/"))
        # Not /dev/stdin, which cannot be opened under uvloop, where it is a socket.
        file = Path(folder, "requirements.txt")
        file.write_text(wanted.text, encoding="utf-8")
        await run_step(await run([f"{folder}/bin/python", *PIP_INSTALL, str(file)], env, workdir))

    async with cache.entry(f"venv-{wanted.digest}", fill) as venv:
        job.facts["venv"] = venv
    # Also on PYTHONPATH, for such commands as torchrun, which start the Python that they came with.
    packages = [str(path) for path in Path(venv).glob("lib/*/site-packages")]
    if env.get("PYTHONPATH"):
        packages.append(env["PYTHONPATH"])
    return {"VIRTUAL_ENV": venv, "PATH": f"{venv}/bin:{env['PATH']}", "PYTHONPATH": ":".join(packages)}
