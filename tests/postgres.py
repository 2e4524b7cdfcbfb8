"""A PostgreSQL server of our own, in a temporary folder and on a free loopback port."""

import os
import shutil
import socket
import subprocess
import tempfile
from itertools import count
from pathlib import Path

PASSWORD = "tr4ce-st0re-pw"


def programs():
    """The folder of the server's programs, which Debian keeps off the PATH. None if missing."""
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=""
    )
    return Path(found).resolve().parent if found else None


class Postgres:
    def __init__(self, *settings):
        """Each setting is like "fsync=off"."""
        self._user = "postgres" if os.getuid() == 0 else None  # It refuses to run as root.
        self._folder = Path(tempfile.mkdtemp(prefix="evalship-postgres-"))
        self._settings, self._numbers, self.is_running = settings, count(), False
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            for path in (self._folder, self._folder / "password"):
                shutil.chown(path, self._user)
        login = ("-U", "postgres", "-A", "scram-sha-256", "--pwfile", "password")
        self._run("initdb", *login, "-E", "UTF8", "--no-locale", "--no-sync")
        self.start()

    def _run(self, program, *arguments):
        command = [programs() / program, "-D", "data", *arguments]
        subprocess.run(
            command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL
        )

    def start(self):
        if not self.is_running:
            place = (f"port={self.port}", "listen_addresses=127.0.0.1", "unix_socket_directories=")
            options = " ".join(f"-c {one}" for one in (*place, *self._settings))
            self._run("pg_ctl", "start", "-l", "log", "-o", options)
            self.is_running = True

    def stop(self, mode="fast"):
        """The mode "immediate" is a crash."""
        if self.is_running:
            self._run("pg_ctl", "stop", "-m", mode)
            self.is_running = False

    def close(self):
        self.stop("immediate")
        shutil.rmtree(self._folder)

    def database(self, options=""):
        """Create an empty database, which `url` and `sql` then mean. Returns its URL."""
        name = f"traces{next(self._numbers)}"
        self.url = f"postgresql://postgres:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        self.sql(f"CREATE DATABASE {name} {options}")
        self.url = self.url.removesuffix("postgres") + name
        return self.url

    def sql(self, query):
        import psycopg

        with psycopg.connect(self.url, autocommit=True, options="-c search_path=evalship") as db:
            cursor = db.execute(query)
            return cursor.fetchall() if cursor.description else None
