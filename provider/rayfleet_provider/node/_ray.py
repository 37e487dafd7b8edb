"""What a node's `ray` command uses of Ray. It imports late, since only `start` needs Ray at all."""

import sys


def start_ray(arguments: list[str], address: str | None) -> None:
    """Run `ray start` in this process.

    Given the node's `address`, Ray need not guess it by aiming a socket at a public one.
    """
    # Ray's command goes on without Serve's subcommands, whose import is over a third of its own.
    sys.modules["ray.serve.scripts"] = None  # type: ignore[assignment]
    from ray._common.utils import reset_ray_address
    from ray._private import ray_constants, services
    from ray.scripts import scripts

    if "--head" in arguments:
        reset_ray_address()  # as Ray's own `stop` does; else its workers' processes pass for a running head
    if address:
        # Ray keeps its ports off the network only when a node's address is exactly 127.0.0.1, and allows that
        # address only in its one-machine mode, where `ray start` refuses to start a worker. A local node's
        # processes run in that mode; this command alone does not.
        ray_constants.ENABLE_RAY_CLUSTER = True
        services.get_node_ip_address = lambda *_, **__: address
    if address == "127.0.0.1" and not any(each.startswith("--ray-client-server-port") for each in arguments):
        scripts.get_ray_client_dependency_error = lambda: "its fixed ports would clash between clusters"
    scripts.cli.main(arguments, prog_name="ray")
