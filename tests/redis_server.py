"""A real Redis on a free loopback port, which a test can kill, freeze and start again.

with RedisServer(program("redis-server"), free_port()) as redis:
    monkeypatch.setenv("EVALSHIP_CACHE_URL", redis.url)
"""

import signal
import subprocess
import time

import redis


class RedisServer:
    def __init__(self, program, port, password=None):
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{port}/0"
        self.client = redis.Redis("127.0.0.1", port, password=password, retry=None)
        self._command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        self._command += ["--requirepass", password] if password else []

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.client.close()
        self.kill()

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        while self._process.poll() is None:
            try:
                return self.client.ping()
            except redis.ConnectionError:
                time.sleep(0.02)
        raise RuntimeError("redis-server did not start")

    def kill(self):
        self._process.kill()
        self._process.wait()

    def freeze(self):
        """It still accepts connections, and never answers."""
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)
