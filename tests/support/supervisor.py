"""Stands in for systemd, which cannot run here: the other end of the notify socket."""

import socket
import tempfile
from contextlib import contextmanager, suppress


class Supervisor:
    def __init__(self, channel):
        self.env = {"NOTIFY_SOCKET": channel.getsockname()}
        self._channel = channel

    def next(self):
        self._channel.settimeout(120)
        return self._channel.recv(999).decode()

    def wait_for(self, words):
        while words not in self.next():
            pass

    def unread(self):
        messages = []
        self._channel.settimeout(0)
        with suppress(BlockingIOError):
            while True:
                messages.append(self._channel.recv(999).decode())
        return messages


@contextmanager
def supervising():
    # A socket's path has to be shorter than pytest's are.
    with (
        tempfile.TemporaryDirectory() as short,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel,
    ):
        channel.bind(f"{short}/notify")
        yield Supervisor(channel)
