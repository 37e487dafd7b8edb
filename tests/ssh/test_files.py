"""scp in both its modes, sftp and rsync, on a process and on a container that has no server for them."""

import inspect
import os
import random
import stat

import asyncssh
import pytest

from rayfleet_actors.agent.ssh.sftp import SftpServer
from rigs import images

slow = pytest.mark.slow
COPIERS = {"scp": ("scp", "-r"), "legacy": ("scp", "-Or"), "rsync": ("rsync", "-rp")}
WITH_SCP = pytest.mark.parametrize("mode", ["-s", "-O"])


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """A large file, many small ones, and odd names."""
    folder = tmp_path_factory.mktemp("tree")
    chance = random.Random(3)
    (folder / "large").write_bytes(chance.randbytes(5 * 2**20 + 1))
    (folder / "many/empty").mkdir(parents=True)
    for number in range(40):
        (folder / f"many/{number}").write_bytes(chance.randbytes(number))
    for name in ("a b", "it's $HOME; *", "-r", "größe"):
        (folder / name).write_text(name)
    (folder / "run.sh").write_text("#!/bin/sh")
    (folder / "run.sh").chmod(0o755)
    return folder


def contents(folder):
    return {
        str(path.relative_to(folder)): path.is_file()
        and (path.read_bytes(), path.stat().st_mode & stat.S_IXUSR)
        for path in folder.rglob("*")
    }


@slow
@pytest.mark.parametrize("name", COPIERS)
def test_a_tree_goes_to_the_working_folder_and_comes_back_the_same(either, name, tree, tmp_path):
    slash = "/" if name == "rsync" else ""

    either.client(*COPIERS[name], f"{tree}{slash}", f"{either.host}:by-{name}")
    either.client(*COPIERS[name], f"{either.host}:by-{name}{slash}", tmp_path / "back")

    assert either.out(f"cat 'by-{name}/a b'") == "a b"
    assert contents(tmp_path / "back") == contents(tree)


@slow
@WITH_SCP
def test_scp_keeps_times_and_modes_when_asked_and_expands_a_glob(container, mode, tmp_path):
    original = tmp_path / f"kept{mode}"
    original.write_text("kept")
    original.chmod(0o660)
    os.utime(original, (1_500_000_000, 1_600_000_000))
    (tmp_path / "back").mkdir()

    container.client("scp", mode, "-p", original, f"{container.host}:")
    container.client("scp", mode, "-p", f"{container.host}:k*{mode}", tmp_path / "back")

    copy = (tmp_path / "back" / original.name).stat()
    assert (stat.S_IMODE(copy.st_mode), copy.st_mtime) == (0o660, 1_600_000_000)
    assert container.out(f"stat -c %u {original.name}") == "4321"


@slow
@WITH_SCP
def test_scp_fails_with_the_cause_where_the_containers_user_may_not(container, mode, tree, tmp_path):
    def failure(source, target):
        return container.client("scp", mode, source, target, code=1).stderr

    assert "Permission denied" in failure(tree / "a b", f"{container.host}:/etc/motd")
    assert "No such file" in failure(f"{container.host}:absent", tmp_path)
    assert failure(tree / "large", f"{container.host}:/dev/full")
    assert container.out("cat /etc/motd") == "of the image"


@slow
@WITH_SCP
def test_links_lead_to_the_containers_files_and_never_to_the_nodes(container, mode, tmp_path):
    of_the_node = tmp_path / "of-the-node"
    of_the_node.write_text("private")
    container.ssh(f"ln -sf /etc/motd inner; ln -sf {of_the_node} outer")

    container.client("scp", mode, f"{container.host}:inner", tmp_path / "inner")
    for path in (of_the_node, "outer", f"../../../../../..{of_the_node}", f"/proc/1/root{of_the_node}"):
        container.client("scp", mode, f"{container.host}:{path}", tmp_path / "outer", code=1)
    container.client("scp", mode, tmp_path / "inner", f"{container.host}:outer", code=1)

    assert (tmp_path / "inner").read_text() == "of the image"
    assert not (tmp_path / "outer").exists()
    assert of_the_node.read_text() == "private"


@slow
def test_sftp_does_each_of_its_commands(either, tree):
    said = either.sftp(
        "mkdir box",
        "cd box",
        f"put -f {tree}/run.sh first",
        "rename first second",
        "ln second hard",
        "ln -s second soft",
        "cp second copy",
        "chmod 600 second",
        "mkdir gone",
        "rmdir gone",
        "rm hard",
        "ls -l",
        "df",
        "pwd",
    ).stdout

    listed = {line.split()[-1]: line[:4] for line in said.splitlines() if line[:3] in ("-rw", "lrw")}
    assert listed == {"second": "-rw-", "copy": "-rwx", "soft": "lrwx"}
    assert "Capacity" in said
    assert said.strip().endswith(f"directory: {either.out('pwd -P')}/box")
    assert either.out("readlink box/soft; cat box/copy") == "second\n#!/bin/sh"


@slow
def test_sftp_lists_a_folder_of_many_files_whole(container):
    container.ssh("mkdir crowd; cd crowd; seq 1500 | xargs touch")

    assert len(container.sftp("@ls -1 crowd").stdout.split()) == 1500


@slow
def test_an_image_without_a_shell_still_takes_files_and_says_what_it_lacks(fleet, client, tree, tmp_path):
    with images.image(files={"/bin/sh": "no program"}) as image:
        action = fleet.submit(["sleep", "600"], image=image)
        action.wait(120, until="running")
        host = f"{action.id}.rayfleet"
        with client.sharing_one_connection(host):
            client("scp", tree / "run.sh", f"{host}:/tmp/copy")
            client("scp", "-O", f"{host}:/tmp/copy", tmp_path)
            refusal = client("ssh", host, "true", code=127).stderr
        action.stop()

    assert (tmp_path / "copy").read_text() == "#!/bin/sh"
    assert "no /bin/sh" in refusal


def test_no_operation_of_asyncsshs_own_sftp_server_is_left_to_act_on_the_node():
    inherited = {name for name, _ in inspect.getmembers(asyncssh.SFTPServer, inspect.isfunction)}
    left = {name for name in inherited - vars(SftpServer).keys() if not name.startswith("_")}

    # The first three touch no file, the next two only refuse, and the last is of a later version of SFTP.
    assert left == {"convert_attrs", "format_longname", "reverse_map_path", "lock", "unlock", "open56"}
