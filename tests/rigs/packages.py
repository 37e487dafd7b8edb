"""A package index on loopback, wheels and projects for it, and a mirror of Pythons."""

import base64
import hashlib
import io
import json
import os
import platform
import ssl
import subprocess
import sys
import sysconfig
import tarfile
import threading
import zipfile
from collections import defaultdict
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import uv

from rayfleet_actors.protocol.messages import Submitter
from rigs.images import libraries_of

ON_THIS_PYTHON = Submitter(path=f"{Path(sys.executable).parent}:/usr/bin:/bin")

# A build backend that needs nothing from an index. It notes each build in the file that $BUILDS names.
BACKEND = """
import os, tomllib, zipfile

def _build(folder, files):
    with open("pyproject.toml", "rb") as file:
        project = tomllib.load(file)["project"]
    name = project["name"]
    if os.environ.get("BUILDS"):
        print(name, file=open(os.environ["BUILDS"], "a"))
    if os.path.exists("kernel.c"):
        open("kernel.py", "w").write(open("kernel.c").read())
    requires = "".join(f"Requires-Dist: {each}\\n" for each in project.get("dependencies", ()))
    info = f"{name}-1.0.dist-info"
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\\nName: {name}\\nVersion: 1.0\\n{requires}"
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    files[f"{info}/entry_points.txt"] = f"[console_scripts]\\n{name} = {name}:main\\n"
    files[f"{info}/RECORD"] = "".join(f"{each},,\\n" for each in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(f"{folder}/{name}-1.0-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    return f"{name}-1.0-py3-none-any.whl"

def build_editable(folder, *_, **__):
    return _build(folder, {f"{os.listdir('src')[0][:-3]}.pth": os.path.abspath("src")})

def build_wheel(folder, *_, **__):
    return _build(folder, {name: open(f"src/{name}").read() for name in os.listdir("src")})
"""


def project(name, dependencies=(), *, says="hello", more="", folder="."):
    """The files of a project with one module, and a command of its name that prints what it `says`."""
    pyproject = f"""
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]

[project]
name = "{name}"
version = "1.0"
dependencies = {json.dumps(list(dependencies))}
{more}
"""
    files = {
        "pyproject.toml": pyproject,
        "backend.py": BACKEND,
        f"src/{name}.py": f"def main(): print({says!r})",
    }
    return {os.path.normpath(f"{folder}/{path}"): text for path, text in files.items()}


def wheel(name, version="1.0", *, requires=(), text="", tag="py3-none-any"):
    """A wheel's file name and content. Its module has `VERSION`, which its command prints."""
    info = f"{name}-{version}.dist-info"
    requirements = "".join(f"Requires-Dist: {each}\n" for each in requires)
    files = {
        f"{name}.py": f"VERSION = {version!r}\ndef main(): print(VERSION)\n{text}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requirements}",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{each},,\n" for each in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path, content in files.items():
            archive.writestr(path, content)
    return f"{name}-{version}-{tag}.whl", buffer.getvalue()


class Index:
    """A context manager. With a `password` it is private, and with a `tls` context it speaks HTTPS."""

    def __init__(self, password=None, tls=None):
        self.files = {}
        self.asked = []
        self.before_answer = lambda: None
        self._wheels = defaultdict(list)
        self._password = password
        self._tls = tls
        self._open = ExitStack()

    def __enter__(self):
        index = self

        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                status, kind, body = index._answer(self)
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body if self.command == "GET" else b"")

            do_GET = do_HEAD = respond

            def log_message(self, *_):
                pass

        server = self._open.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if self._tls:
            server.socket = self._tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self._open.callback(server.shutdown)
        self.root = f"http{'s' if self._tls else ''}://127.0.0.1:{server.server_port}"
        self.url = f"{self.root}/simple"
        return self

    def __exit__(self, *_):
        self._open.close()

    def add(self, name, version="1.0", **options):
        file, self.files[file] = wheel(name, version, **options)
        self._wheels[name].append(file)
        return f"{self.root}/{file}"

    def _answer(self, request):
        path = request.path.partition("?")[0].strip("/")
        self.asked.append(path)
        self.before_answer()
        given = base64.b64decode(request.headers.get("Authorization", "").removeprefix("Basic "))
        if self._password and not given.decode().endswith(f":{self._password}"):
            return 401, "text/plain", b"Log in."
        if path in self.files:
            return 200, "application/octet-stream", self.files[path]
        if files := self._wheels.get(path.removeprefix("simple/")):
            links = (f'<a href="/{file}#sha256={_sha256(self.files[file])}">{file}</a>' for file in files)
            return 200, "text/html", "\n".join(links).encode()
        return 404, "text/plain", b"There is none."

    def mirror_python(self):
        """Offer this very Python for download, as uv's own mirror would. Gives the variables that name it."""
        prefix = Path(sys.base_prefix).resolve()
        program = Path(sys._base_executable).resolve()
        with tarfile.open(
            fileobj=(buffer := io.BytesIO()), mode="w:gz", compresslevel=0, dereference=True
        ) as tar:
            for name in ("python3", f"python3.{sys.version_info.minor}"):
                tar.add(program, f"python/bin/{name}")
            for file in standard_library():
                tar.add(file, f"python/{file.relative_to(prefix)}")
        self.files["1/python.tar.gz"] = buffer.getvalue()
        download = {
            "name": "cpython",
            "arch": {"family": platform.machine(), "variant": None},
            "os": "linux",
            "libc": "gnu",
            **dict(zip(("major", "minor", "patch"), sys.version_info[:3], strict=True)),
            "prerelease": "",
            "url": f"{self.root}/1/python.tar.gz",
            "sha256": _sha256(buffer.getvalue()),
            "variant": None,
        }
        self.files["pythons.json"] = json.dumps({"ours": download}).encode()
        return {"UV_PYTHON_DOWNLOADS_JSON_URL": f"{self.root}/pythons.json", "UV_PYTHON_DOWNLOADS": "manual"}


def standard_library():
    """The files of this Python's library, without the large parts that no test uses."""
    library = Path(sysconfig.get_path("stdlib")).resolve()
    unused = {"test", "site-packages", "idlelib", "tkinter", "lib2to3", "ensurepip", "__pycache__"}
    unused |= {"pydoc_data", "turtledemo", "unittest", "curses", "sqlite3", "dbm", "wsgiref", "venv"}
    folders = [each for each in library.iterdir() if each.is_dir() and each.name not in unused]
    inner = (path for folder in folders for path in folder.rglob("*.py"))
    return [*library.glob("*.py"), *inner, *library.glob("lib-dynload/*.so")]


def python_for_an_image():
    """The files that give an image this Python, with no pip, and with `idna` 0.1 among its packages."""
    program = Path(sys._base_executable).resolve()
    library = standard_library()
    linked = [program, *(file for file in library if file.name.startswith(("zlib", "binascii")))]
    paths = [program, *library, *(Path(path) for each in linked for path in libraries_of(each))]
    packages = sysconfig.get_path("purelib", vars={"base": sys.base_prefix})
    with zipfile.ZipFile(io.BytesIO(wheel("idna", "0.1")[1])) as archive:
        own = {f"{packages}/{name}": archive.read(name) for name in archive.namelist()}
    return {str(path): path for path in paths} | own | {"/bin/python": f'#!/bin/sh\nexec {program} "$@"'}


def self_signed(folder):
    """Make a certificate for 127.0.0.1. Gives its file, and a server's context."""
    certificate, key = folder / "index.pem", folder / "index.key"
    words = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=index"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    command = ["openssl", *words.split(), *extensions.split(), "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return certificate, context


def lock(folder, index):
    """Lock the project in a folder against an index, as its owner would."""
    words = [uv.find_uv_bin(), "lock", "--no-cache", "--quiet", f"--python={sys.executable}"]
    subprocess.run([*words, f"--default-index={index.url}"], cwd=folder, check=True)
    return (folder / "uv.lock").read_text()


def _sha256(content):
    return hashlib.sha256(content).hexdigest()
