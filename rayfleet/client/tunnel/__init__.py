"""SSH tunnels to a head. They outlive the command that opened them, so that the next one is quick."""

import sys

if sys.platform == "win32":
    from rayfleet.client.tunnel.plain import close_tunnel, open_tunnel
else:
    from rayfleet.client.tunnel.master import close_tunnel, open_tunnel

__all__ = ["close_tunnel", "open_tunnel"]
