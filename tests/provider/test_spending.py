"""The rule of max_hourly_cost, and that the planner counts the same money."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from rayfleet.planning.pricing.market import Market
from rayfleet.protocol.catalog import NodeType
from rayfleet.protocol.spending import affordable_min_workers, allowance, hourly_cost


def catalog_of(head=0.0, **types):
    """Each type is a price, or a price and its min_workers."""
    catalog = {"head": NodeType("head", 1, None, price=head, head=True)}
    for name, terms in types.items():
        price, least = terms if isinstance(terms, tuple) else (terms, 0)
        catalog[name] = NodeType(name, 1, None, price=price, min_workers=least, max_workers=1000)
    return catalog


def random_case(chance):
    prices = [None, 0.0, 0.1, 0.3, 0.526, 2.0, 32.77]
    types = {name: (chance.choice(prices), chance.choice([0, 0, 1, 3])) for name in "abcd"}
    return catalog_of(chance.choice([None, 0.1]), **types), chance.choice([0.1, 0.4, 1.0, 5.0, 40.0])


def test_prices_that_add_up_to_the_cap_fit_it():
    assert allowance(catalog_of(small=0.1), 0.3, {}, "small", 5).count == 3


def test_a_refusal_gives_the_sum_with_the_head_and_the_fix():
    allowed = allowance(catalog_of(0.1, big=2.0), 3, {"big": 1}, "big", 1)

    assert allowed.count == 0
    assert "$4.10 an hour, over its max_hourly_cost of $3.00. Delete a node" in allowed.refusal


def test_a_type_without_a_price_is_refused_only_under_a_cap():
    catalog = catalog_of(unknown=None)

    assert allowance(catalog, None, {}, "unknown", 2).count == 2
    assert "fleet.prices" in allowance(catalog, 100, {}, "unknown", 2).refusal


def test_the_money_for_min_workers_goes_to_no_other_type():
    catalog = catalog_of(base=(1.0, 2), extra=1.0)

    assert allowance(catalog, 3, {}, "extra", 3).count == 1
    assert allowance(catalog, 3, {"extra": 1}, "base", 3).count == 2


@pytest.mark.parametrize("seed", range(3))
def test_no_order_of_launches_passes_the_cap_and_the_planner_refuses_the_same_ones(seed):
    chance = random.Random(seed)
    for _ in range(60):
        catalog, cap = random_case(chance)
        least = affordable_min_workers(catalog, cap)
        catalog = {name: replace(type, min_workers=least.get(name, 0)) for name, type in catalog.items()}
        market = Market(catalog, 1000, cap)
        billed = Counter()
        for name in chance.choices("abcd", k=20):
            allowed = allowance(catalog, cap, billed, name, 1)
            assert (market.stock(billed).limit(market.offers[name]) is None) == (allowed.count == 1)
            assert allowed.count or billed[name] >= catalog[name].min_workers
            billed[name] += allowed.count
            assert hourly_cost(catalog, billed) <= cap + 1e-9
