"""What passes between scheduler, agent and gateway can be read by a release that has other classes."""

import asyncio
import pickle
import pickletools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayfleet.errors import Conflict, InvalidInput, StoreError, Unavailable
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.fields import InvalidFields
from rayfleet_actors.protocol.calls import Caller, answer
from rayfleet_actors.protocol.gateway import (
    Endpoint,
    EndpointStatus,
    GatewayLink,
    Load,
    Route,
    Routes,
    Traffic,
)
from rayfleet_actors.protocol.messages import (
    Agent,
    AttemptKey,
    AttemptStatus,
    CardStatus,
    Head,
    Launch,
    LogChunk,
    NodeStatus,
    Orders,
    Report,
    StaleSession,
)
from rayfleet_actors.protocol.plain import plain

KEY = AttemptKey("train", 2)
SPEC = ActionSpec.parse({"command": "true", "gpu_memory": "2GiB", "health_check": {"port": 80}})
ORDERS = Orders([Launch(KEY, SPEC, [{"uuid": "GPU-1", "index": 0, "memory_mib": 2048}], 0.5)], [KEY], [KEY])
NODE = NodeStatus(4.0, 1024, [CardStatus("GPU-1", 0, "L4", 23034)])


class Recorder:
    """Answers every call alike, and keeps the arguments."""

    def __init__(self, result=None):
        self.result = result
        self.arguments = None

    def __getattr__(self, name):
        async def method(**arguments):
            self.arguments = arguments
            if isinstance(self.result, Exception):
                raise self.result
            return self.result

        return method


def pickled(value):
    """As Ray carries it. A class named in the pickle would have to exist on the other side."""
    content = pickle.dumps(value)
    assert [code.name for code, *_ in pickletools.genops(content) if "GLOBAL" in code.name] == []
    return pickle.loads(content)


def call(interface, target, method, *arguments):
    async def send(name, given):
        return pickled(await answer(interface, target, name, pickled(given)))

    return asyncio.run(getattr(Caller(interface, send), method)(*arguments))


def test_orders_arrive_as_they_were_sent():
    agent = Recorder()

    assert call(Agent, agent, "apply", "session", ORDERS) is None
    assert agent.arguments == {"session": "session", "orders": ORDERS}
    assert agent.arguments["orders"].stop[0].action == "train"


@given(st.binary(), st.text(st.characters()), st.integers(0, 2**62), st.none() | st.floats(allow_nan=False))
def test_a_report_arrives_as_it_was_sent_whatever_its_bytes_and_text(data, text, number, utilization):
    status = AttemptStatus(
        KEY,
        "running",
        reason=text,
        usage={"gpu_utilization": utilization, "memory_mib": number},
        progress={"message": text, "metrics": {"epoch": number}},
        notices=[text],
    )
    agent = Recorder(Report([status], [LogChunk(KEY, number, data)], NODE))

    report = call(Agent, agent, "attach", "session", {KEY: number})

    assert report == agent.result
    assert type(report.attempts[0].progress["metrics"]["epoch"]) is int
    assert agent.arguments["log_offsets"] == {KEY: number}


def test_the_gateways_routes_and_traffic_arrive_as_they_were_sent():
    routes = Routes({"line": Route([Endpoint("a.1", "127.0.0.1:80")])}, {"digest": True})
    gateway = Recorder({"line": Traffic({"a.1": EndpointStatus(True, 1)}, 1, 0, 5.0, [Load(1, 1, 2, 3)])})

    traffic = call(GatewayLink, gateway, "sync", routes, 0.0)

    assert (traffic, gateway.arguments["routes"]) == (gateway.result, routes)
    assert traffic["line"].load[0].rps == 3


def test_what_a_later_release_adds_is_ignored_and_what_an_earlier_one_lacks_takes_its_default():
    orders = plain(ORDERS) | {"pause": [KEY]}
    launch = orders["launch"][0]
    launch["not_invented_yet"] = {"corpus": "sha256:0"}
    launch["spec"]["not_invented_yet"] = True
    del launch["replica"]
    agent = Recorder()

    asyncio.run(answer(Agent, agent, "apply", {"session": "session", "orders": orders, "deadline": 5}))

    assert agent.arguments == {"session": "session", "orders": ORDERS}


@pytest.mark.parametrize("method", ["write_snapshot", "drop_outputs", "__init__"])
def test_a_call_that_is_not_in_the_protocol_is_refused_by_name(method):
    head = Recorder()

    reply = asyncio.run(answer(Head, head, method, {}))

    assert (reply["errors"][0], head.arguments) == (Conflict.__name__, None)
    assert repr(method) in reply["message"]


class LaterError(Unavailable):
    pass


@pytest.mark.parametrize(
    ("raised", "arrives_as"),
    [
        (StaleSession("attach again"), StaleSession),
        (StoreError("the disk is full"), StoreError),
        (InvalidFields([(("port",), "is wrong")]), InvalidInput),
        (LaterError("not now"), Unavailable),
    ],
)
def test_an_error_arrives_as_the_closest_class_that_the_caller_knows(raised, arrives_as):
    with pytest.raises(arrives_as) as caught:
        call(Head, Recorder(raised), "read_code", "sha256:0", 0)

    assert (type(caught.value), str(caught.value)) == (arrives_as, str(raised))


def test_saved_routes_open_again_and_those_that_cannot_be_read_leave_the_gateway_waiting(tmp_path, caplog):
    file = tmp_path / "routes.json"
    routes = Routes({"line": Route([Endpoint("a.1", "127.0.0.1:80")])}, {"digest": True})
    assert Routes.read(file) == Routes()

    routes.write(file)
    assert Routes.read(file) == routes

    file.write_text(file.read_text().replace('"format": 1', '"format": 99'))
    assert Routes.read(file) == Routes()
    assert "format 99" in caplog.text
