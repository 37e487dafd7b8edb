"""What an executor and the head agree on, about the tunnel to a worker."""

from rayfleet.storage.repository import FILES_PATH

# Under the file server's path, so that the connection is handed to its thread. A ticket follows.
TUNNEL_PATH = f"{FILES_PATH}tunnels/"
TUNNEL_PROTOCOL = "rayfleet-tunnel"  # in the header `Upgrade`
