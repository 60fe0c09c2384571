"""Finds server programs, and fetches those that conda-forge has. Needs neither Docker nor root."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from filelock import FileLock

PACKAGES = {
    "mysqld": "mysql-server 8.4.*",
    "postgres": "postgresql",
    "redis-server": "redis-server",
    "rabbitmq-server": "rabbitmq-server",
    "docker-compose": "docker-compose",
}


@cache
def program(name):
    if name not in PACKAGES:
        found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
        if not found:
            raise RuntimeError(f"{name} is missing; .ci/run shows which Debian package has it")
        return Path(found)
    # Not under a home directory: as root, PostgreSQL runs as "nobody", who must reach it.
    home = Path(tempfile.gettempdir(), f"celery-dblock-programs-{os.getuid()}")
    home.mkdir(mode=0o755, exist_ok=True)
    if home.stat().st_uid != os.getuid():
        raise RuntimeError(f"{home} belongs to another user")
    prefix = home / name
    with FileLock(home / f"{name}.lock"):
        if not (prefix / "complete").exists() or not (prefix / "bin" / name).exists():
            shutil.rmtree(prefix, ignore_errors=True)
            subprocess.run([sys.executable, __file__, PACKAGES[name], prefix], check=True)
            (prefix / "complete").touch()
    return prefix / "bin" / name


async def _install(package, prefix):
    import rattler

    host = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [package], virtual_packages=host)
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(_install(*sys.argv[1:]))
    os._exit(0)  # without waiting on rattler's own threads
