from contextlib import ExitStack
from copy import copy

import pytest
from hypothesis import settings
from pytest_celery import (
    CeleryBackendCluster,
    CeleryBrokerCluster,
    CeleryTestBackend,
    CeleryTestBroker,
    CeleryTestSetup,
    CeleryTestWorker,
    CeleryWorkerCluster,
)

from celery_dblock import Locker
from celery_dblock.locks import manager
from tests.support import servers
from tests.support.databases import REMOTE
from tests.support.deployment import BROKER_SETTINGS, Deployment
from tests.support.waiting import wait_until

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def _server_fixture(kind, name):
    @pytest.fixture(name=name, scope="session")
    def fixture():
        with kind() as server:
            yield server

    return fixture


_mysql = _server_fixture(servers.MySQL, "mysql")
_mariadb = _server_fixture(servers.MariaDB, "mariadb")
_postgresql = _server_fixture(servers.PostgreSQL, "postgresql")
_sqlite = _server_fixture(servers.SQLite, "sqlite")
_rabbitmq = _server_fixture(servers.RabbitMQ, "rabbitmq")
_redis = _server_fixture(servers.Redis, "redis")
_moto = _server_fixture(servers.SQS, "moto")


@pytest.fixture
def sqs(moto, monkeypatch):
    for name, value in moto.CLIENT_ENV.items():
        monkeypatch.setenv(name, value)
    return moto


@pytest.fixture(scope="session")
def mysqlclient(mysql):
    """The same server, through the other driver."""
    server = copy(mysql)
    server.driver = "mysqldb"
    return server


@pytest.fixture(params=[*REMOTE, "sqlite"])
def database(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def url(database):
    return database.new_database()


@pytest.fixture
def locker(url):
    return Locker(url)


@pytest.fixture(autouse=True)
def _forget_leases():
    """Leases that a test leaves held would be renewed, and keep connections, until exit."""
    yield
    for leftover in list(manager._managers):
        leftover.renewer.grants.clear()
        leftover.releases._pending.clear()
        leftover.releases._markers.clear()
        leftover.store.connections.disconnect()


class LocalSetup(CeleryTestSetup):
    """pytest-celery's setup over local processes, with the deployment's extras passed through."""

    def __init__(self, deployment, broker, backend):
        self.deployment = deployment
        super().__init__(
            CeleryWorkerCluster([CeleryTestWorker(w, deployment.app) for w in deployment.workers]),
            CeleryBrokerCluster(CeleryTestBroker(broker)),
            CeleryBackendCluster(CeleryTestBackend(backend)),
            deployment.app,
        )

    def __getattr__(self, name):
        return getattr(self.deployment, name)

    @property
    def job(self):
        return self.app.tasks["job"]

    def task(self, name):
        return self.app.tasks[name]

    def until_waiting(self, count, timeout=60):
        """The waiters' ids in order, once there are so many."""
        ids = []

        def are_there():
            ids[:] = [waiter.task_id for waiter in self.locker.waiters()]
            return len(ids) == count

        wait_until(are_there, timeout, f"{count} waiter(s)")
        return ids

    def until_listening(self):
        """On Redis a worker subscribes to broadcasts only after it has said that it is ready."""
        wait_until(lambda: self.app.control.ping(limit=1), what="an answer to a ping")

    def started(self, **wanted):
        return [event.id for event in self.journal.events("start", **wanted)]

    def logs(self):
        return "".join(worker.logs() for worker in self.workers)


@pytest.fixture
def deploy(request, tmp_path, redis):
    """Starts workers for a task called "job", given its lock options, or for several ``tasks``."""
    redis.flush()
    deployments = []
    with ExitStack() as stack:

        def deploy(lock=None, *, task=None, tasks=None, url=None, broker="redis", **options):
            conf = BROKER_SETTINGS.get(broker, {}) | options.pop("conf", {})
            broker = "rabbitmq" if broker == "quorum" else broker
            server = request.getfixturevalue(broker) if isinstance(broker, str) else broker
            deployment = Deployment(
                tmp_path,
                url or request.getfixturevalue("mysql").new_database(),
                server.url,
                options.pop("backend", redis.url),
                tasks=tasks or {"job": {"lock": lock or {}, **(task or {})}},
                conf=conf,
                builder=options.pop("builder", "tests.support.jobs:build"),
            )
            deployments.append(stack.enter_context(deployment))
            deployment.app.set_current()
            if workers := options.pop("workers", 1):
                deployment.start(workers, **options)
            setup = LocalSetup(deployment, server, redis)
            assert setup.ready()
            return setup

        yield deploy
        for deployment in deployments:
            for worker in deployment.workers:
                print(f"--- {worker.log}\n{worker.logs()[-6000:]}")  # shown if the test failed
