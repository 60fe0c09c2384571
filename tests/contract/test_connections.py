"""Servers that close, stall, refuse or answer too late."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import create_engine, make_url

from celery_dblock import ConfigurationError, Locker, StoreUnavailable
from tests.support.databases import REMOTE
from tests.support.processes import free_port
from tests.support.proxy import Proxy
from tests.support.servers import PASSWORD
from tests.support.waiting import stays_true, wait_until


@pytest.fixture(params=REMOTE)
def database(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def proxy(url):
    with Proxy(url) as proxy:
        yield proxy


def test_a_take_and_a_release_are_one_round_trip_each(proxy):
    locker = Locker(proxy.url)
    locker._acquirer.manager._rows_until_sweep = 1000
    locker.try_acquire("warm").release()
    before = proxy.requests
    for tag in ("warm", "new"):
        locker.try_acquire(tag).release()
    assert proxy.requests - before == 4


def test_round_trips_do_not_grow_with_the_limit(proxy):
    locker = Locker(proxy.url, ttl=3600)
    locker._acquirer.manager._rows_until_sweep = 1000
    costs = []
    for limit in (2, 500):
        assert all(locker.try_acquire(str(limit), limit=limit) for _ in range(limit - 1))
        before = proxy.requests
        assert locker.try_acquire(str(limit), limit=limit)
        assert locker.try_acquire(str(limit), limit=limit) is None
        costs.append(proxy.requests - before)
    assert max(costs) <= 4  # one less if the free slot is the first


def test_closed_connections_are_replaced_unnoticed(proxy):
    locker = Locker(proxy.url)
    with locker.hold("a"):
        proxy.reset_connections()
        assert locker.try_acquire("a") is None
        proxy.reset_connections()
    assert locker.locks() == []


@pytest.mark.parametrize("limit", [1, 3])
@pytest.mark.parametrize("statement", [b"INSERT INTO", b"SET owner = ''"], ids=["take", "release"])
def test_a_lost_reply_is_neither_a_refusal_nor_a_leak(proxy, locker, statement, limit):
    locker.try_acquire("warm").release()
    proxy.lose_reply_to(statement)
    with Locker(proxy.url).hold("a", limit=limit) as lease:
        assert [info.token for info in locker.locks()] == [lease.token]
    assert proxy.replies_lost == 1
    assert locker.locks() == []


def test_a_silent_server_is_an_error_in_bounded_time_and_a_release_is_retried(proxy, url):
    locker = Locker(create_engine(proxy.url))
    lease = locker.try_acquire("a")
    proxy.dropping = True
    lease.release()
    assert Locker(url).locks()
    proxy.dropping = False
    wait_until(lambda: not Locker(url).locks(), timeout=20)


def test_an_unreachable_server_is_never_taken_for_a_lock(url):
    with pytest.raises(StoreUnavailable) as caught:
        Locker(make_url(url).set(port=free_port())).try_acquire("a")
    assert PASSWORD not in str(caught.value)


@pytest.mark.parametrize("wrong", [{"password": "wrong-password"}, {"database": "absent"}])
def test_an_error_that_waiting_cannot_cure_names_its_cause(url, wrong):
    cause = "Access denied|authentication failed|does not exist"
    with pytest.raises(ConfigurationError, match=cause) as caught:
        Locker(make_url(url).set(**wrong)).try_acquire("a", wait=60)
    assert PASSWORD not in repr(caught.value)
    assert "wrong-password" not in repr(caught.value)


def test_ten_thousand_leases_are_renewed_in_a_few_statements(proxy):
    locker = Locker(proxy.url, ttl=3600)
    claims = [locker._request(str(number), None, 1) for number in range(10_000)]
    manager = locker._acquirer.manager
    manager._rows_until_sweep = 10**6
    grants = [g for n in range(0, 10_000, 50) for g in manager.acquire(claims[n : n + 50])]
    for grant in grants:
        grant.renewed_at -= 1000
    oldest, before = max(grant.renewed_at for grant in grants), proxy.requests
    manager.renewer._renew_due()
    assert min(grant.renewed_at for grant in grants) > oldest
    assert proxy.requests - before < 40  # five statements in several packets, and a login
    manager.renewer.grants.clear()


def test_waiting_threads_do_not_flood_the_database(proxy):
    locker = Locker(proxy.url)
    lease = locker.try_acquire("a")

    def wait():
        with locker.hold("a", wait=60):
            pass

    with ThreadPoolExecutor(40) as threads:
        waiters = [threads.submit(wait) for _ in range(40)]
        assert stays_true(lambda: proxy.requests < 500, 1.5)  # each for itself would make 3,000
        lease.release()
    assert [waiter.result() for waiter in waiters] == [None] * 40
