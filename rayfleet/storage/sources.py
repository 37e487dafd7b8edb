"""One object or a folder of them, in a bucket that a user named. Every call blocks."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain

from rayfleet.errors import FleetError, InvalidInput, NotFound
from rayfleet.storage.bucket_objects import BucketObjects, Forbidden
from rayfleet.storage.connections import Access, NoCredentials
from rayfleet.storage.keys import S3_KEY_NAMES
from rayfleet.storage.objects import Listed

_LINK_SECONDS = 3600
_BUCKET = re.compile(r"[\w.-]{1,222}", re.ASCII)


def split(url: str) -> tuple[str, str]:
    """Part a URL into its bucket's own URL and its key."""
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    if not _BUCKET.fullmatch(bucket) or not bucket.strip("."):
        raise InvalidInput(f"{url[:200]!r} names no bucket; write it like s3://bucket/folder/")
    return f"{scheme.lower()}://{bucket}", key


class BucketSource:
    def __init__(self, url: str, signed_in: BucketObjects | None, public: BucketObjects) -> None:
        """Take the whole bucket twice: with credentials, if there may be any, and without."""
        self._url = url
        self._key = split(url)[1]
        self._folder = self._key.rstrip("/")
        self._ways = [signed_in, public] if signed_in else [public]
        self._bucket: BucketObjects | None = None

    def files(self) -> Iterator[Listed]:
        """List the source, with names relative to it. A single object has the empty name.

        The first page is read before this returns, so a source that is absent or forbidden raises at once.
        """
        refusals: list[FleetError] = []
        for bucket in self._ways:
            try:
                files = self._files_in(bucket)
            except (Forbidden, NoCredentials) as refusal:
                refusals.append(refusal)
            else:
                self._bucket = bucket
                return files
        # Without credentials, what the bucket said tells more than where they were looked for.
        raise next((each for each in refusals if isinstance(each, Forbidden)), refusals[0])

    def _files_in(self, bucket: BucketObjects) -> Iterator[Listed]:
        may_be_one_object = self._key and self._key == self._folder
        refusal: FleetError | None = None
        if may_be_one_object:
            try:
                return iter([bucket.describe(self._key)._replace(name="")])
            except (NotFound, Forbidden) as error:  # a policy may allow only what is under the folder
                refusal = error
        files = self._under_folder(bucket)
        try:
            first = next(files, None)
        except Forbidden:
            if not isinstance(refusal, NotFound):
                raise
            first = None
        if first:
            return chain([first], files)
        if isinstance(refusal, Forbidden):
            raise refusal
        raise NotFound(f"There is nothing at {self._url}.")

    def _under_folder(self, bucket: BucketObjects) -> Iterator[Listed]:
        for found in bucket.listing(self._folder):
            # A console's marker of the folder itself has no name of its own.
            if name := found.name.removeprefix(self._folder).removeprefix("/"):
                yield found._replace(name=name)

    def sign(self, names: list[str]) -> list[str] | None:
        return self._chosen().sign("GET", [self._key_of(name) for name in names], _LINK_SECONDS)

    def read(self, name: str, version: str, offset: int, size: int) -> bytes:
        return self._chosen().read_version(self._key_of(name), version, offset, size)

    def _chosen(self) -> BucketObjects:
        if self._bucket is None:
            self.files()
        assert self._bucket is not None
        return self._bucket

    def _key_of(self, name: str) -> str:
        return "/".join(filter(None, (self._folder, name)))


def ways_in(own: Mapping[str, str], usual: Access) -> tuple[Access | None, Access]:
    """Say how to reach a bucket with credentials, and how without, given an action's own variables.

    This machine's credentials never go to an endpoint that the action chose.
    """
    has_pair = "AWS_ACCESS_KEY_ID" in own and "AWS_SECRET_ACCESS_KEY" in own
    has_keys = has_pair or "GOOGLE_SERVICE_ACCOUNT_KEY" in own
    endpoint = own.get("AWS_ENDPOINT_URL_S3") or own.get("AWS_ENDPOINT_URL")
    access = replace(usual, endpoint=endpoint, region=None) if endpoint else usual
    if has_keys:
        not_keys = {name: value for name, value in usual.env.items() if name not in S3_KEY_NAMES}
        access = replace(access, keys_file=None, env=not_keys | dict(own))
    return access if has_keys or not endpoint else None, replace(access, anonymous=True)
