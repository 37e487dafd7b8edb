from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayfleet.errors import InvalidInput
from rayfleet.specs.settings import FleetSettings


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (True, ("0.0.0.0", 8443, 8444)),
        (443, ("0.0.0.0", 443, 444)),
        (":9000", ("0.0.0.0", 9000, 9001)),
        ("10.0.0.5", ("10.0.0.5", 8443, 8444)),
        ("https://10.0.0.5:9000/", ("10.0.0.5", 9000, 9001)),
        ("[::]:9000", ("::", 9000, 9001)),
        ("::", ("::", 8443, 8444)),
        ("localhost:9000", ("127.0.0.1", 9000, 9001)),
        ({"port": 9000, "gateway_port": False}, ("0.0.0.0", 9000, None)),
    ],
)
def test_listen_is_read_as_people_write_it(written, meant):
    listen = FleetSettings.parse({"listen": written}).listen
    assert (listen.host, listen.port, listen.public_gateway_port) == meant


def test_listen_is_off_unless_asked_for():
    assert FleetSettings.parse({}).listen is FleetSettings.parse({"listen": False}).listen is None


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("fleet.example:8443", "put a name in `name`"),
        ("http://0.0.0.0:80", "only TLS"),
        (70000, "listen.port"),
        ({"cert": "a.pem"}, "both cert and key"),
        ({"gateway_port": True}, "gateway_port"),
        ({"port": 1, "gateway_port": 1}, "other than the API's"),
    ],
)
def test_a_wrong_listen_is_refused_by_name(written, words):
    with pytest.raises(InvalidInput, match=words):
        FleetSettings.parse({"listen": written})


@given(st.text(":[].019a/ ") | st.text() | st.integers() | st.floats() | st.lists(st.integers(), max_size=1))
def test_any_listen_is_read_or_refused(written):
    with suppress(InvalidInput):
        assert 0 < FleetSettings.parse({"listen": written}).listen.port < 65536
