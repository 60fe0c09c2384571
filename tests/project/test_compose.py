"""No Docker engine is needed: the services' commands run as local processes."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from celery import Celery
from sqlalchemy import create_engine, make_url, text

from tests.support.deployment import Worker
from tests.support.processes import ROOT
from tests.support.programs import program
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def services():
    command = [program("docker-compose"), "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=ROOT))["services"]


def test_the_file_is_valid_and_safe(services):
    assert services["mysql"]["image"] == "mysql:8.4"
    assert services["worker"]["deploy"]["replicas"] >= 2
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert all(services[name]["user"] == "10001" for name in ("seed", "worker", "beat"))
    assert {name for name in services if "healthcheck" not in services[name]} == {"seed"}


def test_the_services_run_the_shop(services, mysql, redis, tmp_path):
    redis.flush()
    account = services["mysql"]["environment"]
    user, database = account["MYSQL_USER"], account["MYSQL_DATABASE"]
    mysql.admin(
        f"CREATE DATABASE {database}",
        f"CREATE USER {user} IDENTIFIED BY '{account['MYSQL_PASSWORD']}'",
        f"GRANT ALL ON {database}.* TO {user}",
    )

    def local(word):
        word = word.replace("@mysql:3306", f"@127.0.0.1:{mysql.port}").replace("$$", "$")
        return word.replace("//redis:6379", f"//127.0.0.1:{redis.port}").replace(
            "/tmp", str(tmp_path)
        )

    def environment(name):
        given = {key: local(value) for key, value in services[name]["environment"].items()}
        return {
            **os.environ,
            **given,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }

    def run(name, command):
        subprocess.run(list(map(local, command)), env=environment(name), cwd=ROOT, check=True)

    def start(name, number=0):
        command = map(local, services[name]["command"])
        process = Worker(command, tmp_path / f"{name}{number}.log", environment(name), cwd=ROOT)
        stack.callback(lambda: print(process.logs()))
        stack.callback(process.destroy)
        return process

    with ExitStack() as stack:
        run("seed", services["seed"]["command"])
        workers = [start("worker", n) for n in range(services["worker"]["deploy"]["replicas"])]
        start("beat")
        wait_until(lambda: all(worker.ready() for worker in workers), 60)
        run("worker", ["sh", "-c", services["worker"]["healthcheck"]["test"][1]])
        run("beat", services["beat"]["healthcheck"]["test"][1:])

        shop = Celery(broker=redis.url, backend=redis.url, set_as_current=False)
        engine = create_engine(make_url(environment("seed")["DATABASE_URL"]))
        with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
            count_open = text("SELECT COUNT(*) FROM orders WHERE state = 'open'")
            wait_until(lambda: not connection.scalar(count_open), 60)  # by the periodic job
            connection.execute(text("INSERT INTO orders VALUES (99, 100, 'open')"))
        twice = [shop.send_task("example_worker.orders.settle", [99]) for _ in range(2)]
        assert [result.get(30) for result in twice].count("already settled") >= 1

        callers = [shop.send_task("example_worker.users.list_users") for _ in range(4)]
        answers = [caller.get(30) for caller in callers]
        assert {"users": ["first user", "second user"]} in answers
        assert {"try_again_in": 2} in answers

        moves = [(1, 2, 600), (1, 2, 600), (2, 1, 1), (2, 1, 1)]
        transfers = [shop.send_task("example_worker.accounts.transfer", move) for move in moves]
        assert [result.get(30) for result in transfers].count("transferred") == 3

        exports = [shop.send_task("example_worker.exports.export", [1]) for _ in range(2)]
        first, second = sorted((r.get(30) for r in exports), key=lambda times: times["started_at"])
        assert first["ended_at"] <= second["started_at"]

        stale = "from example_worker import gateway; gateway.capture(99, 1, token=5)"
        done = subprocess.run(
            ["python", "-c", stale], env=environment("worker"), cwd=ROOT, capture_output=True
        )
        assert b"StaleToken" in done.stderr
