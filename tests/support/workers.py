"""Real RPC workers on loopback."""

import subprocess

from support.daemon import SPECTUNE, environment, eventually, free_port


class Worker:
    def __init__(self, folder, *flags, port=None):
        self.port = port or free_port()
        self.endpoint = f"127.0.0.1:{self.port}"
        self._log = folder / f"worker-{self.port}.log"
        command = [*SPECTUNE, "worker", "--port", str(self.port), "-t", "1", *flags]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log, env=environment())

    @property
    def log(self):
        return self._log.read_text()

    def wait(self):
        eventually(lambda: self.process.poll() is not None or "ready" in self.log)
        assert self.process.poll() is None, self.log
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()
