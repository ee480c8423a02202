"""A PostgreSQL for a whole Airflow. With SQLite, a frozen service can lock out all the others."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support.sites import cannot_run
from tests.support.waiting import eventually

_HOME = Path.home() / ".cache/distjob-postgres"
# It refuses to run as root.
_AS_A_USER = ["unshare", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []
_SETTINGS = ["listen_addresses=", "fsync=off", "max_connections=200", "idle_in_transaction_session_timeout=30s"]


def _programs():
    if not (_HOME / "ready").exists() and not shutil.which("micromamba"):
        cannot_run("a whole Airflow needs PostgreSQL, which is installed with micromamba")
    _HOME.mkdir(parents=True, exist_ok=True)
    with (_HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (_HOME / "ready").exists():
            create = ["micromamba", "create", "-qy", "-p", _HOME / "env", "-c", "conda-forge", "postgresql=17"]
            subprocess.run(create, check=True)
            (_HOME / "ready").touch()
    return _HOME / "env/bin"


@contextlib.contextmanager
def postgres(data):
    """Gives its URL. It listens on a Unix socket only."""
    programs = _programs()
    subprocess.run(
        [*_AS_A_USER, programs / "initdb", "-NU", "airflow", "-E", "UTF8", data], check=True, capture_output=True
    )
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets, data.with_suffix(".log").open("w") as log:
        command = [*_AS_A_USER, programs / "postgres", "-D", data, "-k", sockets, *(f"--{one}" for one in _SETTINGS)]
        server = subprocess.Popen(command, stderr=log, start_new_session=True)
        try:
            eventually(lambda: not subprocess.call([programs / "pg_isready", "-qh", sockets]), "PostgreSQL is up")
            yield f"postgresql+psycopg2://airflow@/postgres?host={sockets}"
        finally:
            server.send_signal(signal.SIGQUIT)
            server.wait()
