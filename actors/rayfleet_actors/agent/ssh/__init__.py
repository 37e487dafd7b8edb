"""The SSH server at the far end of a stream. It listens on no port, and the head has let its client in."""
