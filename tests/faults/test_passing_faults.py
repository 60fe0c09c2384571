"""No trouble with the database consumes a message."""

import pytest
from sqlalchemy import make_url

from tests.support.proxy import Proxy
from tests.support.servers import PASSWORD
from tests.support.waiting import wait_until


@pytest.mark.parametrize("broker", ["redis", "quorum"])
def test_a_password_that_is_wrong_for_a_while_fails_no_task(deploy, mysql, broker):
    with Proxy(mysql.new_database()) as proxy:
        user = make_url(proxy.url).username
        setup = deploy({"on_conflict": "queue"}, url=proxy.url, broker=broker)
        lease = setup.locker.try_acquire("job:k")
        results = [setup.job.delay() for _ in range(10)]
        setup.until_waiting(10)
        lease.release()
        mysql.admin(f"ALTER USER {user} IDENTIFIED BY 'another'")
        proxy.reset_connections()
        results += [setup.job.delay() for _ in range(10)]
        wait_until(lambda: setup.logs().count("waits for the lock database") >= 15)
        assert any(
            "ERROR" in line and "Access denied" in line for line in setup.logs().splitlines()
        )
        mysql.admin(f"ALTER USER {user} IDENTIFIED BY '{PASSWORD}'")
        assert [result.get(90) for result in results] == ["k"] * 20
        assert len(setup.started()) == 20
        assert PASSWORD not in setup.logs()


@pytest.mark.parametrize("limit", ["soft_time_limit", "time_limit"])
def test_a_silent_database_does_not_use_up_a_time_limit(deploy, mysql, limit):
    with Proxy(mysql.new_database()) as proxy:
        setup = deploy(url=proxy.url, task={limit: 3}, concurrency=4)
        assert setup.job.delay(key="warm").get(20) == "warm"
        proxy.dropping = True
        results = [setup.job.delay(key=str(number)) for number in range(4)]
        setup.journal.wait("arrived", 9)
        proxy.dropping = False
        assert [result.get(90) for result in results] == list("0123")
