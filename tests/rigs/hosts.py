"""Machines with a real sshd, each in its own network, process, mount and host-name namespaces.

They reach each other and the test, and nothing else. Their Python sees this environment's packages except
rayfleet, so `ray up` must really install the wheel that it ships, without an index.
"""

import contextlib
import io
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import venv
from pathlib import Path

import psutil
import uv

from rigs.needs import need
from rigs.waiting import until

IMAGE = "rayfleet-test-node"  # exists only in the hosts' own engines
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def _run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, **options)
    assert done.returncode == 0, f"{command}: {done.stderr.decode()}"
    return done.stdout.decode()


class Namespaces:
    """All in them ends with the process that holds them, and that with the test's."""

    def __init__(self):
        flags = ["--net", "--pid", "--mount", "--uts", "--fork", "--mount-proc", "--kill-child"]
        # A shell as process 1 reaps orphans; `cat` ends when this process does.
        holder = ["unshare", *flags, "sh", "-c", "echo ready; cat; true"]
        self._holder = subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"ready\n"
        self.pid = psutil.Process(self._holder.pid).children()[0].pid

    def run(self, script, **options):
        enter = ["nsenter", "--target", self.pid, "--net", "--pid", "--mount", "--uts"]
        return _run(*enter, "sh", "-ec", script, env={"PATH": _SYSTEM_PATH}, **options)

    def close(self):
        self._holder.stdin.close()
        self._holder.wait(60)
        self._holder.stdout.close()


class Host(Namespaces):
    def __init__(self, network, number):
        super().__init__()
        self.name = f"host{number}"
        self.address = f"{network.subnet}.{number}"
        self.folder = network.folder / str(number)
        self.home = self.folder / "home"
        self._network = network
        self._number = number

    def boot(self, environment):
        network, folder = self._network, self.folder
        for name in ("home", "mounts"):
            (folder / name).mkdir(parents=True)
        variables = {**network.variables, "HOME": str(self.home), "RAY_TMPDIR": str(folder), **environment}
        profile = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
        for name in (".bashrc", ".bash_profile"):
            (self.home / name).write_text(profile)
        (folder / "passwd").write_text(f"root:x:0:0::{self.home}:/bin/bash\nsshd:x:99:99::/:/bin/false\n")
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{self.address} {self.name}\n")
        (folder / "resolv.conf").write_text("options timeout:1 attempts:1\n")
        (folder / "sshd_config").write_text(
            f"HostKey {network.key}\nAuthorizedKeysFile {network.key}.pub\nStrictModes no\nUsePAM no\n"
            "PermitRootLogin prohibit-password\nPidFile /run/sshd.pid\nPrintMotd no\nPrintLastLog no\n"
            "KexAlgorithms curve25519-sha256\nMaxStartups 100\n"
        )
        network.plug(f"port{self._number}", "eth0", self.pid)
        # An empty /run also hides this machine's Docker engine and init system from the host.
        self.run(f"""
            hostname {self.name}
            ip link set lo up; ip address add {self.address}/24 dev eth0; ip link set eth0 up
            mount -t tmpfs none /run; mkdir -p /run/sshd /tmp/ray_tmp_mount
            mount --bind {folder}/mounts /tmp/ray_tmp_mount
            for file in passwd hosts; do mount --bind {folder}/$file /etc/$file; done
            [ ! -e /etc/resolv.conf ] || mount --bind {folder}/resolv.conf /etc/resolv.conf
        """)
        self.accept_logins()

    def _answers(self):
        with contextlib.suppress(OSError), socket.create_connection((self.address, 22), timeout=5):
            return True

    def start_docker(self):
        """An engine of its own, as Ray's container takes a fixed name and the host's network."""
        options = f"--config-file {self.folder}/daemon.json --data-root {self.folder}/docker"
        options += " --iptables=false --ip-forward=false --bridge=none --storage-driver=vfs"
        self.run(f"echo {{}} >{self.folder}/daemon.json; dockerd {options} >{self.folder}/docker.log 2>&1 &")

    def load_image(self):
        until(lambda: self.run("docker info >/dev/null 2>&1 && echo up || true"), "dockerd", every=0.3)
        settings = " ".join(f"-c 'ENV {name}=\"{value}\"'" for name, value in self._network.variables.items())
        self.run(f"docker import {settings} - {IMAGE}", input=_empty_root())

    def processes(self):
        """The command lines of all that runs besides the host's own services."""
        own = (
            "sh -c echo ready",
            "cat",
            "sshd",
            "sh -ec ps",
            "ps ",
            "dockerd",
            "containerd --config",
            "ssh: ",
        )
        lines = self.run("ps -eo stat=,args=").splitlines()
        commands = [line.split(None, 1)[1] for line in lines if not line.startswith("Z")]
        return [command for command in commands if not command.startswith(own)]

    def refuse_logins(self):
        self.run("kill $(cat /run/sshd.pid)")
        until(lambda: not self._answers(), "sshd to end")

    def accept_logins(self):
        self.run(f"sshd=$(command -v sshd); $sshd -f {self.folder}/sshd_config -E {self.folder}/sshd.log")
        until(self._answers, f"sshd on {self.address}")

    @contextlib.contextmanager
    def cut_off_from(self, other):
        """Each drops the other's packets on arrival, in its own namespace, so no sender gets an error."""
        need(shutil.which("nft", path=_SYSTEM_PATH), "apt-get install nftables")
        with contextlib.ExitStack() as stack:
            for host, sender in ((self, other), (other, self)):
                chain = f"type filter hook input priority 0; ip saddr {sender.address} drop;"
                host.run("nft -f -", input=f"table ip cut {{ chain input {{ {chain} }}; }}\n".encode())
                stack.callback(host.run, "nft delete table ip cut")
            yield

    def find(self, title=""):
        """As psutil's, sshd included; only those whose command line contains `title`."""
        found = []
        for process in psutil.Process(self.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if title in " ".join(process.cmdline()):
                    found.append(process)
        return found


class Network:
    def __init__(self, folder, stack):
        self.folder = folder
        self.subnet = f"198.18.{secrets.randbelow(250) + 1}"  # a range reserved for tests
        self.address = f"{self.subnet}.1"  # the test's own
        self.key = folder / "key"
        self.auth = {"ssh_user": "root", "ssh_private_key": str(self.key)}
        self.hosts = []
        self.variables = {
            "PATH": f"{folder}/python/bin:{_SYSTEM_PATH}",
            "PIP_NO_INDEX": "1",
            "PIP_NO_COMPILE": "0",  # pip reads this inverted
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",
            # Or Ray's processes look for their address by aiming a socket at a public one.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_enable_worker_prestart": "0",
        }
        self._stack = stack
        _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.key)
        python_without_rayfleet(folder / "python")
        # The bridge has a namespace of its own, where this machine's firewall does not apply.
        self._switch = stack.enter_context(contextlib.closing(Namespaces()))
        self._switch.run("ip link add switch type bridge; ip link set switch up")
        ours = f"rf{secrets.token_hex(4)}"
        self.plug("port1", ours, os.getpid())
        _run("sh", "-ec", f"ip address add {self.address}/24 dev {ours}; ip link set {ours} up")

    def plug(self, port, name, pid):
        pair = f"{port} netns {self._switch.pid} type veth peer name {name} netns {pid}"
        _run("ip", "link", "add", *pair.split())
        self._switch.run(f"ip link set {port} master switch up")

    def add_host(self, environment=None):
        host = self._stack.enter_context(contextlib.closing(Host(self, len(self.hosts) + 2)))
        host.boot(environment or {})
        self.hosts.append(host)
        return host

    def docker_section(self):
        """Starts each host's engine. The image is empty, and borrows this machine's programs and Python."""
        need(shutil.which("dockerd", path=_SYSTEM_PATH), "apt-get install docker.io")
        for host in self.hosts:
            host.start_docker()
        for host in self.hosts:
            host.load_image()
            self._stack.callback(host.run, "docker ps -q | xargs -r docker rm -f")
        borrowed = {"/usr", "/etc/alternatives", sys.base_prefix, sys.prefix, str(self.folder / "python")}
        return {
            "image": IMAGE,
            "container_name": "ray",
            "pull_before_run": False,
            "disable_automatic_runtime_detection": True,
            "run_options": ["--shm-size=1g", *(f"-v {path}:{path}:ro" for path in sorted(borrowed))],
        }


def python_without_rayfleet(folder):
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "rayfleet" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    (folder / "bin" / "uv").symlink_to(uv.find_uv_bin())  # as a real installation of that package has


def _empty_root():
    root = io.BytesIO()
    with tarfile.open(fileobj=root, mode="w") as archive:

        def add(name, kind, content=b"", **fields):
            entry = tarfile.TarInfo(name)
            entry.type, entry.size, entry.mode = kind, len(content), 0o755
            for field, value in fields.items():
                setattr(entry, field, value)
            archive.addfile(entry, io.BytesIO(content))

        for name in ("bin", "lib", "lib64"):
            add(name, tarfile.SYMTYPE, linkname=f"usr/{name}")
        for name in ("etc", "root", "sbin", "var/run"):
            add(name, tarfile.DIRTYPE)
        add("tmp", tarfile.DIRTYPE, mode=0o1777)
        add("etc/passwd", tarfile.REGTYPE, b"root:x:0:0::/root:/bin/bash\n")
        add("etc/group", tarfile.REGTYPE, b"root:x:0:\n")
        add("root/.bashrc", tarfile.REGTYPE)
    return root.getvalue()


@contextlib.contextmanager
def network(hosts=0):
    tools = all(
        shutil.which(tool, path=_SYSTEM_PATH) for tool in ("sshd", "ssh", "rsync", "ip", "nsenter", "ps")
    )
    need(tools, "apt-get install openssh-server openssh-client rsync iproute2 procps")
    allowed = subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode == 0
    need(allowed, "run as root, to make namespaces")
    with contextlib.ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="net-", dir="/tmp"))  # short, for Ray's sockets
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        made = Network(folder, stack)
        for _ in range(hosts):
            made.add_host()
        yield made
