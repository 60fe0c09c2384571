"""Databases and brokers at their default durability, each on a loopback port of its own."""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import ClassVar
from uuid import uuid4

import psycopg
import pymysql
import redis
from kombu import Connection
from sqlalchemy import make_url

from .processes import Process, free_port
from .programs import program
from .waiting import wait_until

PASSWORD = "s3cret-hunter2"


class Server:
    env = None
    as_nobody = False

    def __init__(self, *arguments):
        self.arguments = arguments
        self.port = free_port()
        self.home = Path(tempfile.mkdtemp(prefix="dblock-"))
        self.process = None
        self._user = {}
        if self.as_nobody and os.geteuid() == 0:
            shutil.chown(self.home, "nobody")
            self._user = {"user": "nobody"}

    def __enter__(self):
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.home)

    def prepare(self):
        pass

    def start(self):
        command = [*self.command(), *self.arguments]
        self.process = Process(command, self.home / "log", self.env, cwd=self.home, **self._user)
        wait_until(self.ready, 90, f"{type(self).__name__} to start")

    def kill(self):
        if self.process:
            self.process.destroy()

    def ready(self):
        if self.process.exit_code() is not None:
            raise RuntimeError(self.process.logs())
        try:
            self.ping()
        except Exception:
            return False
        return True

    def run(self, *command):
        done = subprocess.run(command, capture_output=True, text=True, cwd=self.home, **self._user)
        if done.returncode:
            raise RuntimeError(done.stdout + done.stderr)


class MySQL(Server):
    driver = "pymysql"

    def prepare(self):
        self.run(program("mysqld"), *self._basics(), "--initialize-insecure")

    def _basics(self):
        return "--no-defaults", f"--datadir={self.home}/data", f"--user={getpass.getuser()}"

    def _addresses(self):
        return f"--port={self.port}", "--bind-address=127.0.0.1", f"--socket={self.home}/socket"

    def command(self):
        return program("mysqld"), *self._basics(), *self._addresses(), "--mysqlx=OFF"

    def ping(self):
        self.admin("SELECT 1")

    def admin(self, *statements):
        root = pymysql.connect(unix_socket=f"{self.home}/socket", user="root", autocommit=True)
        with closing(root), root.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)
            return cursor.fetchall()

    def new_database(self, rights="ALL"):
        """The URL of an empty database, for a user with a password and no other rights."""
        name = f"t{uuid4().hex[:12]}"
        self.admin(
            f"CREATE DATABASE {name} CHARACTER SET utf8mb3",
            f"CREATE USER {name} IDENTIFIED BY '{PASSWORD}'",
            f"GRANT {rights} ON {name}.* TO {name}",
        )
        return f"mysql+{self.driver}://{name}:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def refresh_statistics(self, url):
        """As the server does by itself within ten seconds of a table's growth."""
        self.admin(f"ANALYZE TABLE {make_url(url).database}.celery_dblock_waiters")

    def rows_read(self):
        return sum(
            int(count) for _, count in self.admin("SHOW GLOBAL STATUS LIKE 'Handler_read_%next'")
        )

    def status(self, name):
        return int(self.admin(f"SHOW GLOBAL STATUS LIKE '{name}'")[0][1])


class MariaDB(MySQL):
    def prepare(self):
        normal_root = "--auth-root-authentication-method=normal"
        self.run(program("mariadb-install-db"), *self._basics(), normal_root, "--skip-test-db")

    def command(self):
        # As it starts, MariaDB deletes any other server's temporary tables in its tmpdir.
        return program("mariadbd"), *self._basics(), *self._addresses(), f"--tmpdir={self.home}"


class PostgreSQL(Server):
    as_nobody = True

    def prepare(self):
        initdb = program("postgres").with_name("initdb")
        self.run(initdb, "-D", "data", "-U", "postgres", "-N", "--auth-host=scram-sha-256")

    def command(self):
        return program("postgres"), "-Ddata", "-h127.0.0.1", f"-p{self.port}", f"-k{self.home}"

    def kill(self):
        if self.process and self.process.exit_code() is None:
            self.process.signal_main(signal.SIGQUIT)  # frees its shared memory
            wait_until(lambda: self.process.exit_code() is not None)
        super().kill()

    def ping(self):
        self.admin("SELECT 1")

    def admin(self, *statements):
        place = {"host": str(self.home), "port": self.port}
        with psycopg.connect(**place, user="postgres", autocommit=True) as root:
            for statement in statements:
                cursor = root.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_database(self):
        name = f"t{uuid4().hex[:12]}"
        self.admin(
            f"CREATE USER {name} PASSWORD '{PASSWORD}'", f"CREATE DATABASE {name} OWNER {name}"
        )
        return f"postgresql+psycopg://{name}:{PASSWORD}@127.0.0.1:{self.port}/{name}"


class SQLite:
    def __enter__(self):
        self.home = tempfile.mkdtemp(prefix="dblock-")
        return self

    def __exit__(self, *_):
        shutil.rmtree(self.home)

    def new_database(self):
        return f"sqlite:///{self.home}/{uuid4().hex}.db"


class PgBouncer(Server):
    """In transaction mode, with two server connections for all its clients."""

    as_nobody = True

    def __init__(self, upstream):
        super().__init__()
        (self.home / "users").write_text(f'"{upstream.username}" "{upstream.password}"\n')
        (self.home / "ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={upstream.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        )

    def command(self):
        return program("pgbouncer"), "ini"

    def ping(self):
        socket.create_connection(("127.0.0.1", self.port)).close()


class Redis(Server):
    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def command(self):
        return program("redis-server"), "--port", self.port, "--bind", "127.0.0.1", "--save", ""

    def ping(self):
        socket.create_connection(("127.0.0.1", self.port)).close()
        with redis.Redis.from_url(self.url) as client:
            client.ping()

    def flush(self):
        with redis.Redis.from_url(self.url) as client:
            client.flushall()


class SQS(Server):
    """moto's stand-in. Clients need ``CLIENT_ENV``, or boto would look elsewhere for keys."""

    CLIENT_ENV: ClassVar = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
    env = CLIENT_ENV

    @property
    def url(self):
        return f"sqs://key:secret@127.0.0.1:{self.port}"

    def command(self):
        return Path(sys.executable).with_name("moto_server"), "-H", "127.0.0.1", "-p", self.port

    def ping(self):
        socket.create_connection(("127.0.0.1", self.port)).close()


class RabbitMQ(Server):
    @property
    def url(self):
        return f"amqp://guest:guest@127.0.0.1:{self.port}//"

    def prepare(self):
        (self.home / "plugins").write_text("[].")
        programs = program("rabbitmq-server").parent
        self._epmd = Process(
            [programs / "epmd", "-address", "127.0.0.1", "-port", epmd_port := free_port()],
            self.home / "epmd.log",
        )
        self.env = {
            "PATH": f"{programs}:{os.environ['PATH']}",
            "HOME": str(self.home),
            "ERL_EPMD_PORT": str(epmd_port),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODENAME": f"rabbit{self.port}@localhost",
            "RABBITMQ_NODE_IP_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODE_PORT": str(self.port),
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_MNESIA_BASE": f"{self.home}/data",
            "RABBITMQ_LOG_BASE": f"{self.home}/logs",
            "RABBITMQ_ENABLED_PLUGINS_FILE": f"{self.home}/plugins",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none "
            "-kernel inet_dist_use_interface {127,0,0,1}",
        }

    def __exit__(self, *_):
        self.kill()
        if epmd := getattr(self, "_epmd", None):
            epmd.destroy()
        super().__exit__()

    def command(self):
        return (program("rabbitmq-server"),)

    def ping(self):
        with Connection(self.url) as connection:
            connection.ensure_connection(max_retries=0)
