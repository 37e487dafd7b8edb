"""What is said of a failing connection, which operations are too old, and where dead letters begin."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from rayfleet.errors import Unavailable
from rayfleet_actors.head.publishing.ages import Ages
from rayfleet_actors.head.publishing.health import Health
from rayfleet_actors.head.publishing.outbox import DEAD_LETTERS, Outbox
from rigs.world import World

DAY = 24 * 3600


def watched():
    """A connection's health, its clock, and the reasons that it has announced."""
    clock, reasons = SimpleNamespace(now=0), []
    scheduler = SimpleNamespace(announce=lambda type, subject, data: reasons.append(data["reason"]))
    runtime = SimpleNamespace(scheduler=scheduler, head_checks=[])
    return Health(runtime, "webhook", "mend it", lambda: clock.now), clock, reasons


@given(st.lists(st.tuples(st.sampled_from(["no secret", "401", "503", None]), st.integers(0, 20))))
def test_a_cause_that_lasts_is_the_last_to_be_announced_and_none_is_repeated(tries):
    health, clock, reasons = watched()
    for cause, pause in [*tries, ("lasting", 0), ("lasting", 300)]:
        clock.now += pause
        if cause:
            health.failed(Unavailable(cause))
        else:
            health.succeeded()

    assert reasons[-1] == "lasting"
    assert all(earlier != later for earlier, later in zip([None, *reasons], reasons, strict=False))


def test_an_hour_of_errors_that_all_differ_makes_few_events():
    health, clock, reasons = watched()
    for clock.now in range(0, 3600, 15):
        health.failed(Unavailable(f"request {clock.now} failed"))

    assert 10 < len(reasons) < 25


def test_a_cluster_keeps_its_birth_so_what_was_sent_while_it_was_down_is_carried_out():
    world, born = World(), 100 * DAY
    assert "before this cluster began" in Ages(world.scheduler, born).refusal(born - 1.1 * DAY, born)

    world.restart_scheduler()
    later = born + 10 * DAY
    ages = Ages(world.scheduler, later)

    assert [ages.refusal(sent_at, later) for sent_at in (born - 0.9 * DAY, born + DAY, None)] == [None] * 3


def test_a_store_from_before_births_were_kept_is_as_old_as_its_oldest_event():
    world = World()
    world.scheduler.announce("test.event", "subject", {})
    upgraded_at = world.now + 10 * DAY

    assert Ages(world.scheduler, upgraded_at).refusal(world.now + DAY, upgraded_at) is None


def test_an_operation_is_not_carried_out_once_its_mark_may_have_been_forgotten():
    ages = Ages(World(fleet={"retention": {"age": "7d"}}).scheduler, 0)

    assert ages.refusal(14 * DAY, now=20 * DAY) is None
    assert "retention.age" in ages.refusal(12 * DAY, now=20 * DAY)


def test_dead_letters_that_an_earlier_release_had_not_delivered_are_not_skipped():
    scheduler = World().scheduler
    for _ in range(3):
        scheduler.announce("operation.dead_letter", "subject", {})
    scheduler.store.shelf("cursors").put("kafka", 1)

    outboxes = Outbox.open(SimpleNamespace(scheduler=scheduler), ["kafka", DEAD_LETTERS])

    assert outboxes[DEAD_LETTERS].delivered == 1
