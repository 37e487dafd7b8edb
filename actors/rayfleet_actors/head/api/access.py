"""Secrets and tokens. No route gives back the value of either."""

from typing import Annotated

from fastapi import Request, Response
from pydantic import AfterValidator, Field

from rayfleet.errors import InvalidInput
from rayfleet.protocol.wire import NewTokenView, Role, SecretView, TokenView
from rayfleet.specs.action_types import Label
from rayfleet.specs.fields import Seconds
from rayfleet_actors.head.api.context import Body, reply, runtime_of
from rayfleet_actors.head.api.guard import guarded_router, needs

router = guarded_router(tags=["access"])


def _user(name: str) -> str:
    if "/" in name or name != name.strip():
        raise InvalidInput("cannot contain '/', or start or end with a space")
    return name


class SecretValue(Body):
    value: str


class NewToken(Body):
    user: Annotated[Label, AfterValidator(_user)]
    role: Role = "submit"
    expires_in: Annotated[Seconds, Field(gt=0)] | None = None


@router.get("/v1/secrets", response_model=list[SecretView])
@needs("read-only")
async def secrets(request: Request) -> Response:
    return reply(runtime_of(request).secrets.views())


@router.put("/v1/secrets/{name}", status_code=204)
@needs("admin")
async def set_secret(request: Request, name: str, body: SecretValue) -> Response:
    runtime_of(request).secrets.set(name, body.value)
    return Response(status_code=204)


@router.delete("/v1/secrets/{name}", status_code=204)
@needs("admin")
async def delete_secret(request: Request, name: str) -> Response:
    runtime = runtime_of(request)
    await runtime.secrets.deletions.make(name, runtime.copied)
    return Response(status_code=204)


@router.get("/v1/tokens", response_model=list[TokenView])
@needs("admin")
async def tokens(request: Request) -> Response:
    return reply(runtime_of(request).tokens.views())


@router.post("/v1/tokens", response_model=NewTokenView)
@needs("admin")
async def create_token(request: Request, body: NewToken) -> Response:
    return reply(runtime_of(request).tokens.create(body.user, body.role, body.expires_in))


@router.delete("/v1/tokens/{id_or_user}", response_model=list[TokenView])
@needs("admin")
async def revoke_token(request: Request, id_or_user: str) -> Response:
    """One token, or all of a user's."""
    runtime = runtime_of(request)
    return reply(await runtime.tokens.revocations.make(id_or_user, runtime.copied))
