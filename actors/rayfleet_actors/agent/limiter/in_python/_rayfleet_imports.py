"""Notices that a framework is being imported. Until one is, nothing more of rayfleet is loaded."""

import os
import sys


class _Watcher:
    """A finder of modules that finds none, and so changes nothing about how they load."""

    def __init__(self) -> None:
        self._done: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith("torch."):
            # PyTorch imports many more of its modules once this function is there.
            if hasattr(sys.modules.get("torch.cuda"), "_lazy_call"):
                self._once("_rayfleet_caps", "cap_torch", needs="RAYFLEET_CAP_FRACTION")
        elif name.startswith("jax_plugins.xla_cuda"):
            self._once("_rayfleet_caps", "mark_capped", needs="RAYFLEET_CAP_FRACTION")
        elif name == "deepspeed":
            self._once("_rayfleet_deepspeed", "keep_to_own_cards", needs="RAYFLEET_VISIBLE_DEVICES")
        elif name.startswith("ray.") and hasattr(sys.modules.get("ray._private.services"), "start_raylet"):
            self._once("_rayfleet_ray_driver", "attach_to_own_node", needs="RAYFLEET_RAY")

    def _once(self, module: str, function: str, needs: str) -> None:
        if function in self._done or needs not in os.environ:
            return
        self._done.add(function)
        try:
            getattr(__import__(module), function)()
        except Exception as error:  # the program's own import must not fail for it
            print(f"rayfleet: {function} failed: {error!r}", file=sys.stderr)


def watch() -> None:
    sys.meta_path.insert(0, _Watcher())
