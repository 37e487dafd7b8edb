"""The file server, which takes and hands out objects by signed URLs where no bucket does."""

from rayfleet_actors.head.artifacts.serving.server import FileServer

__all__ = ["FileServer"]
