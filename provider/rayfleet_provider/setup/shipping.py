"""Sends the rayfleet that the user runs, however it was installed, and the same Ray, to the nodes."""

import base64
import hashlib
import importlib.metadata
import importlib.resources
import importlib.util
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

from rayfleet.formats.connection import cluster_folder
from rayfleet.specs.settings import FleetSettings
from rayfleet.storage.files import replace_file
from rayfleet_provider.cloud import Config
from rayfleet_provider.node.commands import ray_script

_ON_NODE = "~/rayfleet_dist"
_PACKAGES = ("rayfleet", "rayfleet_provider", "rayfleet_actors")


def add_installation(cluster: Config) -> None:
    """Install rayfleet after the user's own set-up, which may bring a Python, or another Ray."""
    cluster["file_mounts"][_ON_NODE] = str(_folder(cluster["cluster_name"]))
    install = f"bash {_ON_NODE}/install.sh"
    cluster["head_setup_commands"] = [*cluster["head_setup_commands"], f"{install} head"]
    for section in (cluster, *cluster["available_node_types"].values()):
        if "worker_setup_commands" in section:
            section["worker_setup_commands"] = [*section["worker_setup_commands"], install]


def pack(provider: Config, cluster_name: str) -> None:
    """Write the files that nodes install. The same code gives the same bytes, so Ray skips a repeat."""
    distribution = importlib.metadata.distribution("rayfleet")
    wheel = f"rayfleet-{distribution.version}-py3-none-any.whl"
    extras = _extras(provider)
    for_head = [extra for extra in _storage_extras(provider) if extra not in extras]
    files = {
        wheel: build_wheel(distribution),
        "requirements.txt": f"{_requirement(wheel, extras)}\nray[default]=={_ray_version()}\n".encode(),
        "head.txt": f"{_requirement(wheel, for_head)}\n".encode() if for_head else b"",
        "wheel.txt": f"./{wheel}\n".encode(),
        "ray.sh": ray_script('"$(dirname "$0")/python"').encode(),
        "install.sh": importlib.resources.files(__package__).joinpath("install.sh").read_bytes(),
    }
    folder = _folder(cluster_name)
    for name, content in files.items():
        if not (folder / name).exists() or (folder / name).read_bytes() != content:
            replace_file(folder / name, content)
            (folder / name).chmod(0o644)  # the user in Ray's container is not the one who copies it there
    folder.chmod(0o755)
    for old in folder.glob("*.whl"):
        if old.name != wheel:
            old.unlink()


def _folder(cluster_name: str) -> Path:
    return cluster_folder(cluster_name).absolute() / "dist"


def _ray_version() -> str:
    return importlib.metadata.version("ray")


def _extras(provider: Config) -> list[str]:
    fleet = provider.get("fleet") or {}
    wanted = {provider["cloud"], *(name for name, value in fleet.items() if value is not None)}
    return [extra for extra in ("aws", "gcp", "kafka", "kubernetes") if extra in wanted]


def _storage_extras(provider: Config) -> list[str]:
    """Name the library with which the head finds its own credentials for the bucket, unless it gets keys."""
    storage = FleetSettings.of({"provider": provider}).storage
    if storage is None or storage.credentials:
        return []
    return ["aws" if storage.url.startswith("s3://") else "gcp"]


def _requirement(wheel: str, extras: list[str]) -> str:
    return f"./{wheel}[{','.join(extras)}]" if extras else f"./{wheel}"


def build_wheel(distribution: importlib.metadata.Distribution) -> bytes:
    """Build a wheel from the imported packages and their metadata, without a source tree or an index."""
    info = f"rayfleet-{distribution.version}.dist-info"
    files = dict(sorted(_package_files()))
    for name in ("METADATA", "entry_points.txt"):
        files[f"{info}/{name}"] = (distribution.read_text(name) or "").encode()
    files[f"{info}/WHEEL"] = (
        b"Wheel-Version: 1.0\nGenerator: rayfleet\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    )
    record = "".join(f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return wheel.getvalue()


def _package_files() -> Iterator[tuple[str, bytes]]:
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None
        root = Path(spec.origin).parent
        for file in root.rglob("*"):
            parts = file.relative_to(root).parts
            if file.is_file() and not any(part.startswith(".") or part == "__pycache__" for part in parts):
                yield "/".join((package, *parts)), file.read_bytes()


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
