import asyncio
import copy
import json
import random
from operator import itemgetter

import pytest

from rayfleet.planning.pricing.cost import Rental, Stay, bill
from rayfleet.planning.steps import finish, gathered, in_order
from rayfleet_actors.head.api.long_replies import reply_in_turns
from rayfleet_actors.waiting import in_turns


@pytest.mark.parametrize("count", [0, 1, 1000, 3500])
def test_sorting_in_steps_is_stable(count):
    dice = random.Random(count)
    items = [(dice.randrange(50), number) for number in range(count)]

    assert finish(in_order(items, itemgetter(0))) == sorted(items)


def test_work_in_turns_lets_other_tasks_run():
    async def wait_for_another_task():
        other = asyncio.create_task(asyncio.sleep(0))
        await in_turns(gathered(iter(other.done, True)))
        return other.done()

    assert asyncio.run(wait_for_another_task())


@pytest.mark.parametrize(
    "view",
    [[], {}, list(range(1980)), list(range(4321)), {"by": 'a"b', "lines": [{"key": []}] * 21, "n": None}],
)
def test_a_reply_that_is_encoded_in_turns_is_the_same_json(view):
    sent = []

    def steps():
        yield
        return copy.deepcopy(view)

    async def send(message):
        sent.append(message)

    async def answer():
        response = await reply_in_turns(steps())
        await response({}, None, send)

    asyncio.run(answer())

    start, *parts = sent
    body = b"".join(part["body"] for part in parts)
    assert json.loads(body) == view
    assert int(dict(start["headers"])[b"content-length"]) == len(body)
    assert [part["more_body"] for part in parts] == [True] * (len(parts) - 1) + [False]


def test_a_stay_is_charged_to_each_rental_of_its_machine_that_it_overlaps():
    rentals = [
        Rental("n", "t", price, hour * 3600, (hour + 1) * 3600) for hour, price in enumerate([1, 2, 4, 8])
    ]
    stay = Stay("a", "n", 1.5 * 3600, 2.5 * 3600, share=1, whole_share=1)

    result = bill(reversed(rentals), [stay])

    assert (result.lines[0].dollars, result.idle.dollars, result.total.dollars) == (3, 12, 15)
