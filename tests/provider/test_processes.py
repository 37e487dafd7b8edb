from types import SimpleNamespace
from unittest import mock

import psutil

from rayfleet_provider.node.processes import kill_all


def test_killing_goes_on_until_no_process_is_found():
    parent = mock.Mock(**{"kill.side_effect": psutil.NoSuchProcess(2)})
    late_child = mock.Mock()
    searches = iter([[parent], [late_child], []])

    assert kill_all(lambda: next(searches)) == []
    assert (parent.kill.call_count, late_child.kill.call_count) == (1, 1)


def test_a_process_that_will_not_die_is_returned_at_the_deadline():
    stuck = SimpleNamespace(kill=lambda: None)

    assert kill_all(lambda: [stuck], timeout=0.05) == [stuck]
