"""`code` from a URL, and `requirements`."""

import io
import json
import re
import sys
import zipfile
from pathlib import Path

import httpx
import pytest

from rayfleet.errors import FleetError
from rayfleet_actors.agent.urls import code as remote_code
from rayfleet_actors.agent.urls import fetching
from rayfleet_actors.protocol.messages import Submitter
from rigs import s3
from rigs.agent import Node, tar_of, web_server
from rigs.sources import Site, sources_of
from rigs.waiting import until

pytestmark = pytest.mark.slow
ARCHIVE = tar_of({"project-main/data": "fetched"})


def zip_of(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def test_a_zip_or_a_tar_is_fetched_through_a_passing_fault_and_its_only_folder_is_the_workdir(
    node, monkeypatch
):
    monkeypatch.setattr(fetching, "PAUSES", (0,))
    answers = [(503, b""), (200, ARCHIVE), (200, zip_of({"data": "zipped"})), (200, b"<html>"), (404, b"")]
    with web_server(lambda request: answers.pop(0)) as url:
        assert [node.output("cat data", code=f"{url}/code") for _ in range(2)] == ["fetched", "zipped"]
        assert "not a whole zip or tar" in node.run("true", code=f"{url}/code").reason
        assert (
            node.run("true", code=f"{url}/a?signature=private").reason
            == f"code: {url}/a answered 404 Not Found"
        )


def test_an_expired_link_is_signed_afresh_by_the_configured_endpoint(node, tmp_path):
    def answer(request):
        if request.path == "/sign":
            return 200, json.dumps({"url": json.loads(request.body)["url"].replace("old", "new")}).encode()
        return (200, ARCHIVE) if request.path.endswith("new") else (403, b"Request has expired")

    with web_server(answer) as url, Node(tmp_path / "signing", code_signer=f"{url}/sign") as signing:
        assert signing.output("cat data", code=f"{url}/code?signature=old") == "fetched"
        assert "code_signer" in node.run("true", code=f"{url}/code?signature=old").reason


def give_the_head(node, storage):
    sources = sources_of(storage)
    for call in ("list_source", "sign_source", "read_source"):
        setattr(node.head, call, getattr(sources, call))


def keys_file(folder, keys):
    (folder / "keys").write_text("".join(f"{name}={value}\n" for name, value in keys.items()))
    return str(folder / "keys")


def test_a_node_with_no_login_gets_code_from_either_clouds_bucket(node, s3_bucket, gcs_bucket, monkeypatch):
    def no_login(url, keys):
        raise FleetError("This node has no credentials.")

    monkeypatch.setattr(remote_code, "_as_this_node", no_login)
    for bucket in (s3_bucket, gcs_bucket):
        bucket.put("a/code.tgz", ARCHIVE)
        give_the_head(node, bucket.setting)

        assert node.output("cat data", code=f"{bucket.url}/a/code.tgz") == "fetched"
    assert node.run("true", code="gs://team/other").reason == "code: There is nothing at gs://team/other."
    assert "is a folder" in node.run("true", code="gs://team/a").reason


def test_what_the_head_may_not_read_is_read_with_the_actions_keys_or_the_nodes(
    node, s3_bucket, monkeypatch, tmp_path
):
    s3_bucket.put("code.tgz", ARCHIVE)
    give_the_head(node, s3_bucket.setting | {"credentials": keys_file(tmp_path, s3.STRANGER_KEYS)})
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_bucket.endpoint)
    code = f"{s3_bucket.url}/code.tgz"

    assert node.output("cat data", code=code) == "fetched"
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert node.output("cat data", code=code, secrets=s3.READER_KEYS) == "fetched"
    assert "Give the head access to it" in node.run("true", code=code).reason


def test_an_expired_link_of_a_bucket_is_read_from_the_bucket(node, s3_bucket, monkeypatch):
    s3_bucket.put("old.tgz", ARCHIVE)
    give_the_head(node, s3_bucket.setting)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_bucket.endpoint)
    monkeypatch.setattr(remote_code, "_BUCKET_HOSTS", {"s3": re.compile(r"()127\.0\.0\.1")})
    [link] = s3_bucket.objects().sign("GET", ["old.tgz"], 1)
    until(lambda: httpx.get(link).status_code == 403)

    assert node.output("cat data", code=link) == "fetched"


def test_code_goes_on_after_a_break_and_is_refused_past_the_limit(node, monkeypatch):
    with Site(ARCHIVE) as site:
        site.breaks = [50]
        assert node.output("cat data", code=f"{site.url}/file") == "fetched"
        assert (site.requests, site.sent) == (2, len(ARCHIVE))

        monkeypatch.setattr(remote_code, "MOST_CODE_BYTES", 50)
        assert "more than a node takes" in node.run("true", code=f"{site.url}/file").reason


@pytest.fixture
def index():
    """A page of links with one wheel, and a requirements file that names it."""
    info, asked = "tiny-1.0.dist-info", []
    files = {
        "tiny.py": "NAME = 'tiny'",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }

    def answer(request):
        asked.append(request.path)
        listing = f"\ufeff# pinned\r\n--no-index\r\n{url}/tiny-1.0-py3-none-any.whl\r\n"
        return 200, listing.encode() if request.path.endswith(".txt") else zip_of(files)

    with web_server(answer) as url:
        yield f"{url}/requirements.txt", lambda: sum(path.endswith(".whl") for path in asked)


def test_requirements_are_installed_once_beside_the_packages_that_are_there(node, index):
    listing, downloads_so_far = index
    typed = Submitter(path=f"{Path(sys.executable).parent}:/usr/bin:/bin")
    command = ["python", "-c", "import tiny, psutil; print(tiny.NAME)"]

    keys = [node.launch(command, requirements=listing, submitter=typed) for _ in range(3)]
    missing = node.run("true", requirements=["--no-index", "no-such-package"], submitter=typed)

    assert [node.log(node.ended(key).key) for key in keys] == ["tiny\n"] * 3
    downloads = downloads_so_far()
    assert node.output(command, requirements=listing, submitter=typed) == "tiny\n"
    assert downloads_so_far() == downloads
    assert len(list(node.state.glob("agent/cache/environment-*/record.json"))) == 1
    assert missing.outcome == "launch_failed" and "no-such-package" in missing.reason
