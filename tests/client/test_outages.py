"""Which requests are sent again, against a transport that fails as it is told."""

import json

import pytest

from rayfleet import FleetError, NotFound, Unavailable
from rayfleet.client.session import Reply, Session, Unreachable

OK = Reply(200, {}, json.dumps("done").encode())
BAD_GATEWAY = Reply(502, {}, b"<html>")
REFUSED = Unreachable("It was refused.", sent=False)
CUT_OFF = Unreachable("It was cut off.", sent=True)


class Scripted:
    """Gives these outcomes in turn, and the last one for ever."""

    def __init__(self, *outcomes):
        self.outcomes = list(outcomes)
        self.targets = []

    def send(self, method, target, headers, body, timeout):
        self.targets.append(target)
        outcome = self.outcomes.pop(0) if len(self.outcomes) > 1 else self.outcomes[0]
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome


def test_a_poll_is_repeated_through_an_outage_without_waiting_again():
    transport = Scripted(CUT_OFF, REFUSED, BAD_GATEWAY, OK)

    assert Session(transport).json("GET", "/events", query={"after": 3, "wait": 25}) == "done"
    assert transport.targets == ["/events?after=3&wait=25", *["/events?after=3"] * 3]


@pytest.mark.parametrize(
    ("failure", "words"), [(CUT_OFF, "may have taken effect"), (BAD_GATEWAY, "HTTP 502")]
)
def test_what_must_not_happen_twice_is_repeated_only_until_it_may_have_arrived(failure, words):
    transport = Scripted(REFUSED, REFUSED, failure, OK)

    with pytest.raises(Unavailable, match=words):
        Session(transport).send("POST", "/restart", repeatable=False)
    assert len(transport.targets) == 3


@pytest.mark.parametrize("refusal", [Reply(500, {}, b"broken"), NotFound("The cluster is not up.")])
def test_a_failure_that_no_other_try_could_mend_ends_the_tries(refusal):
    transport = Scripted(REFUSED, refusal, OK)

    with pytest.raises(FleetError, match=r"HTTP 500|not up"):
        Session(transport).send("GET", "/nodes")
    assert len(transport.targets) == 2


def test_without_patience_there_is_one_try():
    transport = Scripted(REFUSED, OK)

    with pytest.raises(Unavailable, match="refused"):
        Session(transport).send("GET", "/nodes", patience=0)
    assert len(transport.targets) == 1


def test_an_outage_that_outlasts_patience_is_raised_with_its_cause():
    with pytest.raises(Unavailable, match="refused"):
        Session(Scripted(REFUSED)).send("GET", "/nodes", patience=0.1)


def test_ctrl_c_during_an_outage_ends_the_tries():
    transport = Scripted(REFUSED, REFUSED, KeyboardInterrupt(), OK)

    with pytest.raises(KeyboardInterrupt):
        Session(transport).send("GET", "/nodes")
    assert len(transport.targets) == 3
