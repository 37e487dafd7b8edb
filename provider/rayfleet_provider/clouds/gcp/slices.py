"""Runs Ray's commands on every host of a TPU pod slice."""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rayfleet_provider.cloud import Config
from rayfleet_provider.clouds.gcp import bodies
from rayfleet_provider.clouds.gcp._ray import host_runners

_MOST_CONNECTIONS = 16


class SliceRunner:
    """Implements Ray's `CommandRunnerInterface` for all the hosts at once.

    Ray's own for TPUs takes the hosts as they are at its making, when a new TPU has none yet, and it
    drops the errors of file copies.
    """

    def __init__(self, ready_node: Callable[[], Config], arguments: Config) -> None:
        self._ready_node = ready_node
        self._arguments = arguments
        self._runners: list[Any] = []

    def run(self, *arguments: Any, **options: Any) -> Any:
        if options.get("port_forward"):  # a local port can lead to one host only
            return self._hosts()[0].run(*arguments, **options)
        return self._on_all(lambda host: host.run(*arguments, **copy.deepcopy(options)))[0]

    def run_init(self, *arguments: Any, **options: Any) -> bool:
        return any(self._on_all(lambda host: host.run_init(*arguments, **options)))

    def run_rsync_up(self, *arguments: Any, **options: Any) -> None:
        self._on_all(lambda host: host.run_rsync_up(*arguments, **options))

    def run_rsync_down(self, *arguments: Any, **options: Any) -> None:
        self._hosts()[0].run_rsync_down(*arguments, **options)  # several would overwrite each other

    def remote_shell_command_str(self) -> Any:
        return self._hosts()[0].remote_shell_command_str()

    def _hosts(self) -> list[Any]:
        if not self._runners:
            node = self._ready_node()
            self._runners = host_runners(node | {"acceleratorType": bodies.tpu_type(node)}, self._arguments)
        return self._runners

    def _on_all(self, act: Callable[[Any], Any]) -> list[Any]:
        with ThreadPoolExecutor(_MOST_CONNECTIONS) as pool:
            return list(pool.map(act, self._hosts()))
