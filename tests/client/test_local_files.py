import io
import os
import tarfile
from functools import partial
from types import SimpleNamespace

import pytest

from rayfleet.client import code
from rayfleet.client.output_archives import fetch_archive
from rayfleet.client.outputs import NoMatch, Origin, download
from rayfleet.client.requirements import inline_requirements
from rayfleet.client.session import Reply
from rayfleet.errors import InvalidInput, LimitExceeded, NoRoom, NotFound
from rayfleet.storage.scanning import scan
from rayfleet.storage.uploading import upload
from rigs.repository import MemoryRepository


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def sent(folder):
    uploads = []
    head = SimpleNamespace(
        json=lambda *_: {"present": False}, send=lambda *request: uploads.append(request[2])
    )
    code.send_code(head, folder)
    return tarfile.open(fileobj=io.BytesIO(uploads[0]))


def names(folder):
    return sorted(
        member.name for member in sent(folder) if not member.isdir() and "ignore" not in member.name
    )


def test_ignore_files_apply_as_in_git_also_from_above_the_folder(tmp_path):
    rules = {
        ".gitignore": "\ufeff*.log\r\ndata/\r\n!\r\n",
        "app/.gitignore": "!keep.log\n/top\n!data/small\nconfig.yaml",
        "app/.rayfleetignore": "!config.yaml\n*.ipynb",
        ".git/info/exclude": "mine",
    }
    kept = ["config.yaml", "keep.log", "sub/data", "sub/top", "train.py"]
    left = ["a.log", "top", "data/small", "mine", "n.ipynb", "env/pyvenv.cfg", "sub/.git/HEAD"]
    write(tmp_path, rules | {f"app/{name}": "" for name in kept + left})
    assert names(tmp_path / "app") == kept


def test_a_folder_that_its_repository_ignores_is_sent_when_asked_for(tmp_path):
    write(tmp_path, {".git/HEAD": "", ".gitignore": "*", "build/main.py": ""})
    assert names(tmp_path / "build") == ["main.py"]


def test_links_stay_inside_the_archive_and_programs_stay_executable(tmp_path):
    folder = write(tmp_path, {"app/run": "", "library/util.py": "shared"}) / "app"
    (folder / "run").chmod(0o700)
    (folder / "inside").symlink_to(folder / "run")
    (folder / "outside").symlink_to("../library")
    (folder / "broken").symlink_to("nowhere")
    (tmp_path / "library/loop").symlink_to(".")
    os.mkfifo(folder / "pipe")

    archive = sent(folder)

    assert archive.getnames() == ["inside", "outside", "outside/util.py", "run"]
    assert (archive.getmember("inside").linkname, archive.getmember("run").mode) == ("run", 0o755)
    assert archive.extractfile("outside/util.py").read() == b"shared"


def test_the_digest_depends_on_content_alone(tmp_path):
    one, two = (write(tmp_path / name, {"a.py": "1"}) for name in "12")
    os.utime(two / "a.py", (5, 5))
    assert code.send_code(None, one) == code.send_code(None, two)
    write(two, {"a.py": "2"})
    assert code.send_code(None, one) != code.send_code(None, two)


def test_a_folder_that_is_too_large_is_refused_unread_naming_its_largest_file(tmp_path):
    write(tmp_path, {"a.py": "", "model.pt": ""})
    os.truncate(tmp_path / "model.pt", 2**30)
    with pytest.raises(LimitExceeded, match=r"model\.pt \(1024 MiB\).*\.gitignore"):
        code.send_code(None, tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_requirements_file_is_read_as_pip_reads_it(tmp_path, encoding, end):
    lines = [
        "# models",
        "torch>=2  # cuda",
        "",
        "-r more/base.txt",
        "x==1 \\",
        "  --hash=sha256:a",
        "y @ a.zip#b",
    ]
    write(tmp_path, {"needs.txt": end.join(lines).encode(encoding), "more/base.txt": "numpy"})
    expected = ["torch>=2", "numpy", "x==1    --hash=sha256:a", "y @ a.zip#b"]
    assert inline_requirements("needs.txt", tmp_path) == expected
    assert inline_requirements([tmp_path / "needs.txt", "rich"], None) == [*expected, "rich"]


def test_a_missing_or_circular_requirements_file_is_refused(tmp_path):
    write(tmp_path, {"loop.txt": "-r loop.txt"})
    for name, words in (("loop.txt", "includes itself"), ("none.txt", "cannot read")):
        with pytest.raises(InvalidInput, match=words):
            inline_requirements(name, tmp_path)


def archive_of(members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
            member.size = 0 if member.issym() else len(content)
            archive.addfile(member, io.BytesIO(content) if member.size else None)
    return packed.getvalue()


def head_with(*archives):
    """Gives the first archive's first part, and all else from the last."""

    def send(method, path, query):
        archive = next(order, archives[-1])
        headers = {"etag": str(hash(archive)), "rayfleet-size": str(len(archive))}
        return Reply(200, headers, archive[query["offset"] :][:4096])

    order = iter(archives)
    return SimpleNamespace(send=send)


def download_from(head, folder, only=()):
    view = {"id": "old", "saved": None, "has_outputs": True}
    return download(Origin(None, None, partial(fetch_archive, head)), view, folder, only, None).files


def test_outputs_that_would_land_outside_the_folder_are_left_out_with_a_warning(tmp_path):
    members = [
        ("../up", b"x"),
        ("out", ".."),
        ("out/through", b"x"),
        ("best", "model"),
        ("model", b"weights"),
    ]
    with pytest.warns(UserWarning, match="left out"):
        download_from(head_with(archive_of(members)), tmp_path / "results")
    assert os.listdir(tmp_path) == ["results"]
    assert (tmp_path / "results/best").read_text() == "weights"


def test_outputs_that_are_replaced_during_a_download_are_not_mixed(tmp_path):
    old, new = (archive_of([("model", letter * 9000)]) for letter in (b"a", b"b"))
    download_from(head_with(old, new), tmp_path)
    assert (tmp_path / "model").read_bytes() == b"b" * 9000


def test_a_pattern_chooses_from_an_archive_too(tmp_path):
    archive = archive_of([("./out/model.pt", b"weights"), ("out/log.txt", b"text")])

    assert download_from(head_with(archive), tmp_path, ["*.pt"]) == [tmp_path / "out/model.pt"]
    assert os.listdir(tmp_path / "out") == ["model.pt"]
    with pytest.raises(NoMatch, match=r"'\*\.bin'.*out/model\.pt"):
        download_from(head_with(archive), tmp_path, ["*.bin"])


def saved_as(tree, files=1):
    saved = {"tree": tree, "bytes": 7, "files": files}
    return {"id": "train", "saved": saved, "has_outputs": True}


def test_old_outputs_come_as_an_archive_if_the_head_cannot_make_a_tree_of_them(tmp_path):
    def find(tree):
        raise NoRoom("full")

    head = head_with(archive_of([("model", b"weights")]))
    origin = Origin(SimpleNamespace(find=find), None, partial(fetch_archive, head))

    assert download(origin, saved_as("old", files=0), tmp_path, (), None).files == [tmp_path / "model"]


def test_a_snapshot_that_has_gone_since_it_was_listed_gives_way_to_the_newer_one(tmp_path):
    repository = MemoryRepository()
    newer = saved_as(upload(scan(write(tmp_path / "node", {"work/model": "weights"})), repository).tree)
    gone = saved_as("0" * 64)

    fetched = download(Origin(repository, lambda id: newer, None), gone, tmp_path, (), None)

    assert (fetched.view, fetched.files) == (newer, [tmp_path / "model"])
    with pytest.raises(NotFound, match="not there"):
        download(Origin(repository, lambda id: gone, None), gone, tmp_path, (), None)


def test_constraints_stay_those_of_the_code_when_the_ones_beside_the_list_are_not_sent(tmp_path):
    lines = ["-c pins.txt", "--find-links wheels"]
    files = {"needs.txt": "\n".join(lines), "pins.txt": "", "wheels/a.whl": ""}
    needs = write(tmp_path / "here", files) / "needs.txt"

    assert inline_requirements(needs, None, code_is_remote=True) == lines
    assert inline_requirements(needs, write(tmp_path / "app", files)) == lines
