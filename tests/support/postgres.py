"""A real PostgreSQL from conda-forge, on loopback."""

import itertools
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
from sqlalchemy.exc import OperationalError

from gpu_spawner.sandbox import programs
from gpu_spawner.sandbox.processes import LOOPBACK, Processes, free_port
from gpu_spawner.store.location import make_engine

_NOBODY = 65534
_AS_NOBODY = (
    f"import os, sys; os.setgroups([]); os.setgid({_NOBODY}); os.setuid({_NOBODY});"
    "os.execv(sys.argv[1], sys.argv[1:])"
)
_numbers = itertools.count()


@contextmanager
def running_postgres():
    with closing(Processes()) as processes:
        server = Postgres(processes)
        server.start()
        yield server
        server.stop()


class Postgres:
    def __init__(self, processes):
        self._processes, self._port, self.password = processes, free_port(), secrets.token_hex()
        self._programs, self._runner = _install(), []
        self._data = processes.folder / "data"
        self._data.mkdir()
        (password_file := processes.folder / "password").write_text(self.password)
        if os.geteuid() == 0:
            self._runner = [sys.executable, "-I", "-c", _AS_NOBODY]
            for path in (processes.folder, self._data):
                os.chown(path, _NOBODY, _NOBODY)
        options = ["-U", "hub", "-A", "scram-sha-256", "--pwfile", password_file, "--no-sync", "--no-locale"]
        subprocess.run(
            [*self._runner, self._programs / "initdb", "-D", self._data, "-E", "UTF8", *options],
            cwd=processes.folder,
            env={"TZ": "UTC0"},
            stdout=subprocess.DEVNULL,
            check=True,
        )

    def start(self):
        options = ["-D", self._data, "-h", LOOPBACK, "-p", self._port, "-k", "", "-F"]
        command = [*self._runner, self._programs / "postgres", *options]
        self._process = self._processes.start("postgres", command, {"TZ": "UTC0"})
        self._process.wait_until(self._answers)

    def stop(self):
        self._process.popen.send_signal(signal.SIGINT)
        self._process.popen.wait()
        self._processes.stop(self._process)

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        """It accepts connections, and says nothing."""
        server = psutil.Process(self._process.popen.pid)
        server.suspend()
        try:
            yield
        finally:
            server.resume()

    def new_database(self):
        """Returns its URL."""
        name = f"db{next(_numbers)}"
        self._execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, name):
        return f"postgresql://hub:{self.password}@{LOOPBACK}:{self._port}/{name}"

    def _execute(self, statement):
        engine = make_engine(self._url("postgres"), must_exist=False)
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.exec_driver_sql(statement)

    def _answers(self):
        with suppress(OperationalError):
            self._execute("SELECT 1")
            return True
        return False


def _install():
    """PostgreSQL does not run as root and cannot be moved, and nobody else may read root's cache."""
    folder = programs.cache_folder()
    if os.geteuid() == 0:
        (folder := Path(tempfile.gettempdir(), "gpu-spawner-postgres")).mkdir(0o755, exist_ok=True)
        assert folder.lstat().st_uid == 0, f"{folder} is somebody else's"
    with patch.object(programs, "cache_folder", lambda: folder):
        return programs.install_programs(("postgresql 17.*",), "PostgreSQL")
