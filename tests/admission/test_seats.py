from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from rayfleet_actors.admission import failed_logins
from rayfleet_actors.admission.failed_logins import FailedLogins
from rayfleet_actors.admission.seats import Seats, Visitor

STEP = st.tuples(st.sampled_from(["arrive", "log in", "leave"]), st.sampled_from("abc"), st.integers(0, 20))


@settings(max_examples=40)
@given(st.lists(STEP, min_size=30, max_size=100))
def test_the_caps_hold_and_only_the_largest_party_ever_loses(steps):
    seats = Seats(4)
    seats.most_strangers = 3
    present = {}  # each visitor's user, or None

    def arrive(address):
        def drop():
            user = present[visitor]
            shares = Counter(filter(None, present.values()))
            assert user is None or shares[user] == max(shares.values()) > 1
            del present[visitor]

        visitor = Visitor(seats, address, drop)
        present[visitor] = None

    for step, name, index in steps:
        if step == "arrive" or not present:
            arrive(name)
            continue
        visitor = list(present)[index % len(present)]
        if step == "leave":
            visitor.leave()
            del present[visitor]
        elif visitor.is_stranger and visitor.take_seat(name):
            present[visitor] = name
        elif visitor.is_stranger:
            assert name in present.values(), "a user without a connection was refused"
        strangers = list(present.values()).count(None)
        assert len(seats.strangers) == strangers <= 3
        assert len(seats.seated) == len(present) - strangers <= 4


def test_failed_logins_are_counted_by_address_and_by_the_minute():
    now = 0
    failures = FailedLogins(lambda: now)
    assert [failures.is_one_too_many("guesser", token) for token in range(21)] == [False] * 20 + [True]
    assert [failures.is_one_too_many("stale job", "revoked") for _ in range(301)] == [False] * 300 + [True]
    now = 60
    assert not failures.is_one_too_many("guesser", "another")


def test_a_flood_of_addresses_is_not_remembered(monkeypatch):
    monkeypatch.setattr(failed_logins, "_MOST_ADDRESSES", 2)
    failures = FailedLogins()
    assert [failures.is_one_too_many(address, "") for address in "abca"] == [False, False, True, False]
