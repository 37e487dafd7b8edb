"""Cloud Storage's XML API on loopback, as obstore and signed links use it.

By default it is an emulator, which anyone may use. With `emulator=False` it checks each token and each
signature against the key of one service account, as the real service does.
"""

import base64
import gzip
import hashlib
import itertools
import json
import re
from datetime import UTC, datetime
from email.utils import formatdate
from functools import cache
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from rayfleet.storage.connections import Access
from rayfleet.storage.opening import open_bucket
from rigs.ec2_gce_wire import Dropped, FakeService, Refusal, _Handler

_ACCOUNT = "fleet@project.iam.gserviceaccount.com"
_HOST = "storage.googleapis.com"  # that it stands for
_PAGE = 1000
_SMALLEST_PART = 5 * 2**20
_MADE_AT = 1_700_000_000


@cache
def _private_key():
    return rsa.generate_private_key(65537, 2048)


def service_account_key():
    pem = _private_key().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    fields = {"client_email": _ACCOUNT, "private_key": pem.decode(), "private_key_id": "1"}
    return json.dumps({"type": "service_account", **fields})


def access_token():
    """Make a token that the fake accepts, as Google's login would give one."""
    signature = _private_key().sign(b"person", padding.PKCS1v15(), hashes.SHA256())
    return f"person.{base64.urlsafe_b64encode(signature).decode()}"


def _xml(root, *children):
    return f'<?xml version="1.0" encoding="UTF-8"?><{root}>{"".join(children)}</{root}>'.encode()


def _tag(name, text):
    return f"<{name}>{escape(str(text))}</{name}>"


def _etag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


class FakeGcs(FakeService):
    def __init__(self, emulator=True):
        super().__init__()
        self.buckets = {}  # each maps names to contents
        self.public = set()  # the buckets that anyone may read and list
        self.gzipped = set()  # the names that are stored with Content-Encoding: gzip
        self.environment = {"STORAGE_EMULATOR_HOST": self.url}
        self._is_emulator = emulator
        self._uploads = {}
        self._numbers = itertools.count(1)
        self._server.RequestHandlerClass = _GcsHandler

    def answer(self, method, target, headers, body):
        url = urlsplit(target)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        bucket, _, name = unquote(url.path[1:]).partition("/")
        if method in ("PUT", "POST") and "Content-Length" not in headers:
            raise Refusal(411, "MissingContentLength")
        if bucket not in self.buckets:
            raise Refusal(404, "NoSuchBucket", "The specified bucket does not exist.")
        is_open = method in ("GET", "HEAD") and bucket in self.public
        if not self._is_known(method, url, query, headers) and not is_open:
            raise Refusal(403, "AccessDenied", "Access denied.")
        objects = self.buckets[bucket]
        return self.perform(
            method, name, lambda: self._carry_out(method, objects, name, query, headers, body)
        )

    def _is_known(self, method, url, query, headers):
        if "X-Goog-Signature" in query:
            self._check_link(method, url, query, headers)
        elif token := headers.get("Authorization", "").removeprefix("Bearer").strip():
            signed, _, signature = token.rpartition(".")
            _verify(
                base64.urlsafe_b64decode(signature + "=="), signed, Refusal(401, "AuthenticationRequired")
            )
        else:
            return self._is_emulator
        return True

    def _check_link(self, method, url, query, headers):
        """Check a signature of version 4."""
        fields = sorted((quote(name, safe=""), quote(value, safe="")) for name, value in query.items())
        names = query["X-Goog-SignedHeaders"]
        values = {name: headers[name] for name in names.split(";")} | {"host": _HOST}
        request = [
            method,
            quote(unquote(url.path)),  # Google documents that every reserved character is encoded
            "&".join(f"{name}={value}" for name, value in fields if name != "X-Goog-Signature"),
            "".join(f"{name}:{value}\n" for name, value in sorted(values.items())),
            names,
            "UNSIGNED-PAYLOAD",
        ]
        digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
        scope = query["X-Goog-Credential"].partition("/")[2]
        signed = "\n".join(["GOOG4-RSA-SHA256", query["X-Goog-Date"], scope, digest])
        _verify(bytes.fromhex(query["X-Goog-Signature"]), signed, Refusal(403, "SignatureDoesNotMatch"))
        signed_at = datetime.strptime(query["X-Goog-Date"], "%Y%m%dT%H%M%S%z").timestamp()
        if self.clock() > signed_at + int(query["X-Goog-Expires"]):
            raise Refusal(400, "ExpiredToken", "The provided token has expired.")

    def _carry_out(self, method, objects, name, query, headers, body):
        if not name:
            if method != "GET":
                raise Refusal(400, "InvalidArgument")  # there is no deleting in bulk
            return 200, {}, _listing(objects, query)
        if "uploads" in query or "uploadId" in query:
            return self._multipart(method, objects, name, query, body)
        if method == "PUT":
            if headers.get("x-goog-if-generation-match") == "0" and name in objects:
                raise Refusal(412, "PreconditionFailed")
            return 200, self._store(objects, name, body), b""
        if name not in objects:
            raise Refusal(404, "NoSuchKey", "The specified key does not exist.")
        if method == "DELETE":
            del objects[name]
            return 204, {}, b""
        return self._get(objects[name], name, headers)

    def _store(self, objects, name, content):
        objects[name] = content
        return {"ETag": _etag(content), "x-goog-generation": str(next(self._numbers))}

    def _get(self, content, name, headers):
        about = {"ETag": _etag(content), "Last-Modified": formatdate(_MADE_AT, usegmt=True)}
        if name in self.gzipped:
            if "gzip" not in headers.get("Accept-Encoding", ""):
                return 200, about | {"ETag": f"W/{about['ETag']}"}, gzip.decompress(content)
            about["Content-Encoding"] = "gzip"
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("Range", ""))
        if not span:
            return 200, about, content
        first = int(span[1])
        if first >= len(content):
            raise Refusal(416, "InvalidRange")
        part = content[first : int(span[2]) + 1 if span[2] else None]
        return 206, about | {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(content)}"}, part

    def _multipart(self, method, objects, name, query, body):
        if "uploads" in query:
            upload = str(next(self._numbers))
            self._uploads[upload] = {}
            return 200, {}, _xml("InitiateMultipartUploadResult", _tag("UploadId", upload))
        if query["uploadId"] not in self._uploads:
            raise Refusal(404, "NoSuchUpload")
        if method == "PUT":
            self._uploads[query["uploadId"]][query["partNumber"]] = body
            return 200, {"ETag": _etag(body)}, b""
        sent = self._uploads.pop(query["uploadId"])
        if method == "DELETE":
            return 204, {}, b""
        parts = [sent[number] for number in re.findall(r"<PartNumber>(\d+)<", body.decode())]
        if any(len(part) < _SMALLEST_PART for part in parts[:-1]):
            raise Refusal(400, "InvalidArgument", "A part is too small.")
        about = self._store(objects, name, b"".join(parts))
        return 200, about, _xml("CompleteMultipartUploadResult", _tag("ETag", about["ETag"]))


def _verify(signature, text, refusal):
    try:
        _private_key().public_key().verify(signature, text.encode(), padding.PKCS1v15(), hashes.SHA256())
    except InvalidSignature:
        raise refusal from None


def _listing(objects, query):
    after = query.get("continuation-token") or query.get("start-after", "")
    names = sorted(name for name in objects if name.startswith(query.get("prefix", "")) and name > after)
    made_at = _tag("LastModified", datetime.fromtimestamp(_MADE_AT, UTC).isoformat())
    entries = [
        f"<Contents>{_tag('Key', name)}{_tag('Size', len(objects[name]))}"
        f"{_tag('ETag', _etag(objects[name]))}{made_at}</Contents>"
        for name in names[:_PAGE]
    ]
    if len(names) > _PAGE:
        entries.append(_tag("NextContinuationToken", names[_PAGE - 1]))
    return _xml("ListBucketResult", *entries)


class _GcsHandler(_Handler):
    """Its answers have headers of their own, which those of the other fakes do not."""

    def _answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        try:
            status, headers, reply = self.server.service.answer(self.command, self.path, self.headers, body)
        except Dropped:
            self.close_connection = True
            return
        except Refusal as refusal:
            error = _xml("Error", _tag("Code", refusal.code), _tag("Message", refusal.message))
            status, headers, reply = refusal.status, {}, error
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(reply))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _answer


class Bucket:
    """The counterpart of `rigs.s3.Bucket`."""

    def __init__(self, service, key_file):
        self.service = service
        self.name = "team"
        self.url = "gs://team"
        self.contents = service.buckets[self.name] = {}
        self.setting = {"url": f"{self.url}/fleet", "endpoint": service.url, "credentials": str(key_file)}
        self._key_file = key_file

    def objects(self, prefix=""):
        return open_bucket(f"{self.url}/{prefix}", Access(self.service.url, keys_file=lambda: self._key_file))

    def put(self, key, data):
        self.contents[key] = data

    def keys(self, prefix=""):
        return sorted(name for name in self.contents if name.startswith(prefix))


@pytest.fixture
def gcs_bucket(tmp_path_factory):
    key_file = tmp_path_factory.mktemp("gcs") / "key.json"
    key_file.write_text(service_account_key())
    with FakeGcs(emulator=False) as service:
        yield Bucket(service, key_file)
