"""Stands for a process of Ray's where a test may not start a second Ray: `python stand_in.py TITLE PORT`.

It listens on that port of the loopback, and goes on in the background with TITLE in its command line.
"""

import os
import signal
import socket
import sys

if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", int(sys.argv[2])))
    if os.fork() == 0:
        os.closerange(0, 3)  # or whoever reads the command's output would wait for ever
        signal.pause()
