"""The head's side of uploads and downloads. Their bytes go by signed URLs, never through these routes."""

from typing import Annotated

from fastapi import Path, Request, Response
from pydantic import Field
from typing_extensions import TypedDict

from rayfleet.storage.manifests import DIGEST
from rayfleet.storage.repository import MOST_IN_CALL
from rayfleet_actors.head.api.context import LARGEST_NUMBER, Body, reply, runtime_of
from rayfleet_actors.head.api.guard import guarded_router, needs

router = guarded_router(tags=["files"])
_DIGEST = f"^{DIGEST.pattern}$"
Digest = Annotated[str, Field(pattern=_DIGEST)]
Size = Annotated[int, Field(ge=0, le=LARGEST_NUMBER, strict=True)]


class Offer(Body):
    sizes: dict[Digest, Size] = Field(max_length=MOST_IN_CALL)


class Wanted(Body):
    objects: list[Digest] = Field(max_length=MOST_IN_CALL)


class NewTree(Body):
    manifest: Digest


class Tree(TypedDict):
    manifest: str | None


class Urls(TypedDict):
    urls: dict[str, str]


def _needs_host(request: Request) -> bool:
    """A caller that came through Ray has no address of the API to complete a URL with."""
    return bool(request.scope.get("through_ray"))


@router.get("/v1/trees/{tree}", response_model=Tree)
@needs("read-only")
async def find_tree(request: Request, tree: Annotated[str, Path(pattern=_DIGEST)]) -> Response:
    """The object that lists a tree's files, or null. A tree that was found stays for ten minutes at least."""
    return reply(Tree(manifest=await runtime_of(request).library.find_tree(tree)))


@router.post("/v1/objects/offer", response_model=Urls)
@needs("submit")
async def offer_objects(request: Request, body: Offer) -> Response:
    """Announce objects by their SHA-256 and size. Each that is missing gets a URL to PUT it to.

    A URL without a host is on the API's own address.
    """
    urls = await runtime_of(request).library.offer_objects(body.sizes, absolute=_needs_host(request))
    return reply(Urls(urls=urls))


@router.post("/v1/objects/locate", response_model=Urls)
@needs("read-only")
async def locate_objects(request: Request, body: Wanted) -> Response:
    """A URL to GET each object of a tree from, whole or by a range."""
    library = runtime_of(request).library
    library.refuse_code(body.objects)
    urls = await library.locate_objects(body.objects, absolute=_needs_host(request))
    return reply(Urls(urls=urls))


@router.post("/v1/trees", status_code=204)
@needs("submit")
async def commit_tree(request: Request, body: NewTree) -> Response:
    """Make a tree of an uploaded manifest. An action then names it in `inputs`, as `tree:ID`."""
    await runtime_of(request).library.commit_tree(body.manifest)
    return Response(status_code=204)
