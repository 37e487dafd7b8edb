"""A real terminal with a program in it, as a user has one, and a connection that breaks."""

import fcntl
import os
import random
import select
import socket
import struct
import subprocess
import sys
import termios
import threading
from contextlib import suppress

from rigs.waiting import until


class Window:
    """Runs `python ARGUMENTS` on a terminal of its own. A context manager."""

    def __init__(self, *arguments, columns=100, rows=30, env=None):
        self._ours, self._theirs = os.openpty()
        self.resize(columns, rows)
        self._modes = termios.tcgetattr(self._theirs)
        self._output = bytearray()
        self._seen = 0
        self._reading = threading.Lock()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", sys.executable, *map(str, arguments)],
            stdin=self._theirs,
            stdout=self._theirs,
            stderr=self._theirs,
            env=os.environ | {"TERM": "xterm", "NO_COLOR": "1"} | (env or {}),
        )
        os.set_blocking(self._ours, False)
        self._is_open = True
        self._reader = threading.Thread(target=self._keep_reading, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.close()

    def close(self):
        """Close the window, which hangs its program up."""
        if self._is_open:
            self._is_open = False
            self._reader.join()
            os.close(self._ours)
            os.close(self._theirs)

    @property
    def text(self):
        return self._output.decode(errors="replace")

    @property
    def is_restored(self):
        return termios.tcgetattr(self._theirs) == self._modes

    def type(self, text):
        """Type, once the program takes each key as it comes."""
        until(lambda: not self.is_restored, "the terminal to be raw")
        keys = text.encode()
        while keys:
            select.select([], [self._ours], [], 60)
            keys = keys[os.write(self._ours, keys) :]

    def resize(self, columns, rows):
        fcntl.ioctl(self._ours, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def expect(self, text):
        """Wait for this text after what was last expected, and give what came between."""
        wanted = text.encode()
        try:
            until(lambda: self._output.find(wanted, self._seen) >= 0, repr(text), every=0.005)
        except AssertionError as error:
            raise AssertionError(f"{error}; the window ends with {self.text[-2000:]!r}") from None
        found = self._output.find(wanted, self._seen)
        between = self._output[self._seen : found]
        self._seen = found + len(wanted)
        return between.decode(errors="replace")

    def exit_code(self):
        """Wait for the program's end, and check that it has left the terminal as it found it."""
        code = self.process.wait(60)
        self._read()
        assert self.is_restored
        return code

    def _keep_reading(self):
        while self._is_open:
            select.select([self._ours], [], [], 0.05)
            self._read()

    def _read(self):
        with self._reading, suppress(BlockingIOError):
            while True:
                self._output += os.read(self._ours, 2**16)


class BadLine:
    """Passes connections on to a port of this machine. A context manager.

    It cuts off a share of the answers, whose requests have then taken effect, and all while it is `down`.
    """

    def __init__(self, port):
        self.loss = 0.0
        self.down = False
        self.cuts = 0
        self._port = port
        self._random = random.Random(0)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._port)) as server:
            other = {client: server, server: client}
            for each in other:
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not self.down:
                for source in select.select(list(other), [], [], 0.05)[0]:
                    data = source.recv(2**20)
                    if source is server and self._random.random() < self.loss:
                        self.cuts += 1
                        return
                    if not data:
                        return
                    other[source].sendall(data)
