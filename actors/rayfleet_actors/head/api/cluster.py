"""The cluster as a whole: its nodes, cost, events and metrics."""

from typing import Annotated, Any

from fastapi import Query, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field
from typing_extensions import TypedDict

from rayfleet.protocol.views import CostView, EventView, NodeTypeView, NodeView
from rayfleet.protocol.wire import MOST_PAGE, ClusterView, NodeOperation
from rayfleet.specs.action_types import Id, Label
from rayfleet.specs.fields import Seconds
from rayfleet_actors.head.api.context import (
    Body,
    Position,
    Wait,
    caller_of,
    own_version,
    reply,
    runtime_of,
    scheduler_of,
)
from rayfleet_actors.head.api.guard import guarded_router, needs
from rayfleet_actors.head.api.long_replies import reply_in_turns
from rayfleet_actors.protocol.versions import PROTOCOL
from rayfleet_actors.waiting import in_turns

router = guarded_router(tags=["cluster"])


class NewNode(Body):
    type: Label
    name: Id | None = None
    keep_for: Annotated[Seconds, Field(gt=0)] | None = None
    idle: Seconds | None = None


class Added(TypedDict):
    name: str


class Health(TypedDict):
    ok: bool


@router.get("/health", response_model=Health)
@needs("anyone")
async def health() -> Response:
    return reply(Health(ok=True))


@router.get("/metrics", response_class=PlainTextResponse)
@needs("read-only")
async def metrics(request: Request) -> Response:
    """For Prometheus, which needs a token too; a read-only one will do."""
    return PlainTextResponse(await request.app.state.metrics.text(), media_type="text/plain; version=0.0.4")


@router.get("/v1/cluster", response_model=ClusterView)
@needs("read-only")
async def about(request: Request) -> Response:
    """Also says whom the token belongs to."""
    config = runtime_of(request).config
    user, role = caller_of(request)
    return reply(
        ClusterView(
            name=config.cluster,
            cloud=config.cloud,
            version=own_version(),
            protocol=PROTOCOL,
            user=user,
            role=role,
        )
    )


@router.get("/v1/nodes", response_model=list[NodeView])
@needs("read-only")
async def nodes(request: Request) -> Response:
    return await reply_in_turns(scheduler_of(request).nodes_in_steps())


@router.post("/v1/nodes", response_model=Added)
@needs("admin")
async def add_node(request: Request, body: NewNode) -> Response:
    """Rent a machine and keep it for a time, or until it has idled for one."""
    return reply(Added(name=scheduler_of(request).add_node(body.type, body.name, body.keep_for, body.idle)))


@router.post("/v1/nodes/{node}/{operation}", status_code=204)
@needs("admin")
async def operate_node(
    request: Request, node: str, operation: NodeOperation, force: bool = False
) -> Response:
    """Stop, restart, drain or delete a node. `delete` with `force` ends it at once, whatever runs there."""
    scheduler_of(request).operate_node(operation, node, force)
    return Response(status_code=204)


@router.get("/v1/node-types", response_model=list[NodeTypeView])
@needs("read-only")
async def node_types(request: Request) -> Response:
    scheduler = scheduler_of(request)
    return reply(scheduler.node_types(await in_turns(scheduler.nodes_in_steps())))


@router.get("/v1/node-checks", response_model=dict[str, list[dict[str, Any]]])
@needs("read-only")
async def node_checks(request: Request) -> Response:
    """What `rayfleet doctor` finds on each node."""
    return reply(await runtime_of(request).check_nodes())


@router.get("/v1/cost", response_model=CostView)
@needs("read-only")
async def cost(
    request: Request,
    by: Annotated[str, Query(description="action, project, type or label:KEY")] = "action",
    since: Annotated[float | None, Query(allow_inf_nan=False, description="Unix seconds")] = None,
) -> Response:
    return await reply_in_turns(scheduler_of(request).cost_in_steps(by, since))


@router.get("/v1/events", response_model=list[EventView])
@needs("read-only")
async def events(
    request: Request,
    after: Position = 0,
    limit: Annotated[int, Query(ge=1, le=MOST_PAGE)] = MOST_PAGE,
    wait: Wait = 0,
) -> Response:
    """Those that follow number `after`, in order. `rayfleet-last-event` is the newest one's number."""
    runtime = runtime_of(request)
    page = runtime.scheduler.events(after, limit)
    if not page and wait and await runtime.changed(None, wait):
        page = runtime.scheduler.events(after, limit)
    response = reply(page)
    response.headers["rayfleet-last-event"] = str(runtime.scheduler.last_event())
    return response
