"""Several tags, limits, shares, order, debounce, replace and chains, on real workers."""

import random
import signal
import time
from functools import partial
from itertools import pairwise

import psutil
import pytest
from celery import chain
from celery.exceptions import TaskRevokedError
from sqlalchemy import make_url

from celery_dblock import ConfigurationError, LockHeld, StoreUnavailable
from tests.support.processes import free_port, is_alive
from tests.support.timing import undisturbed
from tests.support.waiting import stays_true, wait_until


@pytest.fixture
def flows(deploy):
    return partial(deploy, builder="tests.support.flows:build")


def seen(setup, field, **wanted):
    return [getattr(event, field) for event in setup.journal.events("start", **wanted)]


def test_a_thousand_transfers_among_five_accounts_finish_and_never_overlap(flows):
    setup, dice = flows(workers=2, backend=None, loglevel="WARNING"), random.Random(1)
    for _ in range(1000):
        setup.task("transfer").delay(*dice.sample("abcde", 2), seconds=0.002)
    setup.journal.wait("end", 1000, timeout=200)
    for account in "abcde":
        events = [e for e in setup.journal.events() if account in (e.source, e.target)]
        assert [event.kind for event in events] == ["start", "end"] * (len(events) // 2)
        tokens = [event.tokens[f"account:{account}"] for event in events[::2]]
        assert all(earlier < later for earlier, later in pairwise(tokens))
    assert setup.journal.most_at_once() == 2


def test_a_waiter_holds_nothing_and_is_passed_on_a_free_tag_but_not_for_ever(flows):
    setup = flows()
    transfer = setup.task("transfer")
    with setup.locker.hold("account:a"):
        waiter = transfer.delay("a", "b")
        setup.until_waiting(2)
        assert setup.held() == ["account:a"]
        transfer.delay("b", "c").get(20)
        transfer.delay("b", "c", gate="gate")
        setup.journal.wait("start", 2)
    later = transfer.delay("a", "d")
    setup.until_waiting(4)
    assert stays_true(lambda: len(setup.started()) == 2, 1)
    setup.journal.open_gate()
    later.get(20)
    assert setup.started()[2:] == [waiter.id, later.id]


def test_a_limit_in_all_and_one_for_each_tenant_are_reached_and_never_passed(flows):
    setup = flows(workers=2, concurrency=3, backend=None)
    teams = ["pro a"] * 12 + ["free b", "pro c", "free d"] * 8
    for team in teams:
        setup.task("export").delay(team, seconds=0.3)
    setup.journal.wait("end", len(teams), timeout=90)
    assert setup.journal.most_at_once() == 4
    assert [setup.journal.most_at_once(team=team) for team in ("pro a", "free b")] == [3, 1]
    assert setup.journal.most_at_once(team="pro c") <= 3


def test_a_tenant_with_a_thousand_waiters_delays_no_other(flows):
    setup = flows(concurrency=4, loglevel="WARNING")
    export = setup.task("export")
    export.delay("free big", gate="never")
    setup.journal.wait("start")
    for _ in range(1000):
        export.apply_async(["free big"], ignore_result=True)
    setup.until_waiting(2000, timeout=120)
    for _ in range(3):
        export.delay("pro small", gate="never")
    setup.journal.wait("start", 3, timeout=5, team="pro small")


@pytest.mark.parametrize(("team", "cause"), [("unknown", "KeyError"), ("nonsense", "'many'")])
def test_a_limit_callable_that_goes_wrong_fails_that_task_alone(flows, team, cause):
    setup = flows()
    with pytest.raises(ConfigurationError, match=f"export: .*limit.*{cause}"):
        setup.task("export").delay(team).get(20)
    setup.task("export").delay("free a").get(20)


@pytest.mark.parametrize("sharer", ["index", "index_or_skip"])
def test_sharers_overlap_and_a_rebuild_runs_alone_though_they_keep_coming(flows, sharer):
    setup = flows(workers=2, concurrency=4)  # a slot is left even if one worker gets all three
    for number in range(3):
        setup.task(sharer).delay(number, gate="gate")
    setup.journal.wait("start", 3)
    rebuild = setup.task("rebuild").delay(seconds=0.2)
    setup.until_waiting(1)
    latecomer = setup.task(sharer).delay(3, seconds=0.3)
    wait_until(lambda: latecomer.ready() or len(setup.locker.waiters()) == 3)
    setup.journal.open_gate()
    for number in range(4, 200):
        setup.task(sharer).delay(number, seconds=0.3)
        if rebuild.ready():
            break
        time.sleep(0.05)
    assert setup.started()[3] == rebuild.id
    events = setup.journal.events()
    assert [(e.kind, e.task) for e in events[6:8]] == [("start", "rebuild"), ("end", "rebuild")]
    assert isinstance(latecomer.get(20, propagate=False), LockHeld) == (sharer == "index_or_skip")


def test_a_thousand_ordered_sends_keep_their_order_through_retries_and_a_kill(flows):
    setup = flows(workers=2, backend=None, loglevel="WARNING")
    for n in range(1000):
        how = {"fails": 2 * (n % 250 == 7), "gate": "gate" if n == 500 else None}
        setup.task("post").apply_async([n], how, priority=n % 10)
    pid = setup.journal.wait("start", timeout=120, n=500).pid
    (victim,) = [w for w in setup.workers if pid in [child.pid for child in w.pool_children()]]
    victim.kill_all_but_its_keeper()
    setup.journal.open_gate()
    setup.journal.wait("end", timeout=120, n=999)
    expected = [n for n in range(1000) for _ in range(1 + 2 * (n % 250 == 7) + (n == 500))]
    assert seen(setup, "n") == expected


def test_an_ordered_task_whose_child_is_killed_keeps_its_place(flows):
    setup = flows(conf={"worker_lost_wait": 1})
    results = [setup.task("post").delay(n, gate="gate") for n in range(3)]
    psutil.Process(setup.journal.wait("start").pid).kill()
    setup.journal.open_gate()
    results[-1].get(30)
    assert seen(setup, "n") == [0, 0, 1, 2]


@pytest.mark.alone
def test_an_ordered_send_on_a_free_tag_starts_at_once(flows):
    setup, delays = flows(), []
    # A new worker loads modules and opens connections as it first needs them, so it gets a burst,
    # which needs them all, and then sends like the timed ones.
    for result in [setup.task("post").delay(None, account=f"burst {n}") for n in range(30)]:
        result.get(20)
    for n in range(10):
        setup.task("post").delay(None, account=f"single {n}").get(20)
    wait_until(lambda: not setup.held() and not setup.locker.waiters())
    with undisturbed():
        for n in range(10):
            sent_at = time.monotonic()
            setup.task("post").delay(n, account=str(n)).get(20)
            delays.append(setup.journal.wait("start", n=n).at - sent_at)
    assert max(delays) < 0.1


def test_an_ordered_send_needs_the_database_and_a_countdown_joins_the_end(flows, mysql):
    setup = flows()
    late = setup.task("post").apply_async([0], countdown=1)
    setup.task("post").delay(1)
    late.get(20)
    assert seen(setup, "n") == [1, 0]
    setup.app.conf.dblock_url = make_url(mysql.new_database()).set(port=free_port())
    with pytest.raises(StoreUnavailable):
        setup.task("post").delay(2)


@pytest.mark.parametrize("name", ["search", "search_once"])
def test_a_burst_runs_once_with_its_last_arguments_after_it_has_gone_quiet(flows, name):
    setup = flows(workers=2)
    for n in range(8):
        last_sent_at = time.monotonic()
        setup.task(name).delay(n)
        time.sleep(0.1)
    assert setup.journal.wait("start").at - last_sent_at > 1
    assert stays_true(lambda: seen(setup, "n") == [7], 1.5)


def test_endless_triggers_run_once_every_debounce_max(flows):
    setup = flows()
    began = time.monotonic()
    for n in range(200):
        setup.task("search").delay(n)
        if setup.journal.count("start") == 3:
            break
        time.sleep(0.15)
    starts = [began, *seen(setup, "at")]
    assert len(starts) == 4
    # Counted from the first send, since one start that is late shortens the gap after it.
    assert all(at - began >= 3 * number for number, at in enumerate(starts))
    assert all(later - earlier < 4.5 for earlier, later in pairwise(starts))


@pytest.mark.parametrize("pool", ["prefork", "solo", "threads", "gevent"])
def test_a_new_build_stops_the_running_one_and_its_subprocesses(flows, pool):
    setup = flows(pool=pool, concurrency=2 if pool == "gevent" else 1)
    old = setup.task("compile").delay(0, spawns=True, gate="never")
    setup.journal.wait("start")
    child = psutil.Process(setup.journal.wait("spawned").child)
    sent_at = time.monotonic()
    new = setup.task("compile").delay(1)
    assert setup.journal.wait("end", n=0).at - sent_at < 2
    setup.journal.wait("start", n=1)
    assert not is_alive(child)
    new.get(20)
    with pytest.raises(TaskRevokedError, match="stopped"):
        old.get(20)
    assert stays_true(lambda: seen(setup, "n") == [0, 1], 1)
    assert setup.journal.most_at_once() == 1


def test_a_build_that_will_not_stop_is_killed_and_not_delivered_again(flows):
    setup = flows(conf={"worker_lost_wait": 0.1})
    old = setup.task("compile").delay(0, swallows=True, gate="never")
    setup.journal.wait("start")
    setup.task("compile").delay(1).get(30)
    with pytest.raises(TaskRevokedError, match="killed"):
        old.get(20)
    assert stays_true(lambda: seen(setup, "n")[-1] == 1, 1)


def test_an_older_builds_retry_does_not_stop_a_newer_build(deploy):
    setup = deploy({"on_conflict": "replace"})
    with setup.locker.hold("job:k"):
        setup.job.delay(then="retry later")
    old = setup.app.AsyncResult(setup.journal.wait("end").id)
    wait_until(lambda: old.state == "RETRY")
    new = setup.job.delay(gate="gate")
    with pytest.raises(LockHeld, match="newer copy"):
        old.get(20)
    setup.journal.open_gate()
    assert new.get(20) == "k"


def test_a_holder_that_cannot_be_stopped_is_waited_for_and_the_newest_build_runs(flows):
    setup = flows()
    with setup.locker.hold("build"):
        results = [setup.task("compile").delay(n) for n in range(5)]
        wait_until(lambda: [result.state for result in results[:4]] == ["REVOKED"] * 4)
        assert stays_true(lambda: not setup.started(), 2)
    results[4].get(20)
    assert seen(setup, "n") == [4]


def test_two_chains_do_not_interleave(flows):
    setup = flows(workers=2)
    step = setup.task("step")
    with setup.locker.hold("site"):
        chains = []
        for name in "AB":
            links = (
                step.si(f"{name}1", "retry"),
                step.si(f"{name}2", "replace"),
                step.si(f"{name}3"),
            )
            chains.append(chain(*links).delay())
            setup.until_waiting(len(chains))
    setup.journal.wait("end")
    assert stays_true(lambda: not setup.locker.try_acquire("site"), 0.4)  # during the back-off
    chains[1].get(30)
    assert seen(setup, "name") == [c + link for c in "AB" for link in ("1", "1", "2", "2'", "3")]
    tokens = [tokens["site"] for tokens in seen(setup, "tokens")]
    assert tokens == sorted(set(tokens))
    wait_until(lambda: not setup.held(), 5)


@pytest.mark.parametrize("ending", ["failure", "death", "revoked retry", "revoked link", "expiry"])
def test_a_chain_that_ends_early_frees_the_tag_at_once(flows, ending):
    setup = flows()
    step = setup.task("step")
    then = {"failure": "fail", "revoked retry": "retry"}.get(ending)
    second = step.si("2").set(expires=0) if ending == "expiry" else step.si("2")
    last = chain(step.si("1", then, countdown=600, gate="gate"), second).delay()
    first = setup.journal.wait("start")
    if ending == "death":
        psutil.Process(first.pid).send_signal(signal.SIGKILL)
    if ending == "revoked link":
        setup.app.control.revoke(last.id, reply=True, limit=1, timeout=20)
    setup.journal.open_gate()
    if ending == "revoked retry":
        wait_until(lambda: last.parent.state == "RETRY")
        assert stays_true(setup.held, 0.5)
        last.parent.revoke()
    assert setup.locker.try_acquire("site", wait=5)
    assert stays_true(lambda: seen(setup, "name") == ["1"], 0.5)


def test_a_chains_tag_lapses_if_its_next_link_never_arrives(flows):
    setup = flows(conf={"dblock_unique_ttl": 2})
    step = setup.task("step")
    chain(step.si("1"), step.si("2").set(queue="nobody")).delay()
    ended = setup.journal.wait("end")
    assert setup.locker.try_acquire("site", wait=10)
    assert time.monotonic() - ended.at > 2


def test_every_option_works_on_every_database(flows, url):
    setup = flows(url=url, concurrency=3)
    step = setup.task("step")
    results = [
        *(setup.task("transfer").delay(*pair) for pair in ("ab", "ba", "bc")),
        *(setup.task("export").delay("free a") for _ in range(3)),
        *(setup.task("post").delay(n, fails=n % 2) for n in range(4)),
        *(setup.task("index").delay(n) for n in range(3)),
        setup.task("rebuild").delay(),
        setup.task("search").delay(0),
        chain(step.si("1"), step.si("2")).delay(),
    ]
    old = setup.task("compile").delay(0, gate="never")
    setup.journal.wait("start", task="compile")
    for result in (*results, setup.task("compile").delay(1)):
        result.get(60)
    assert old.state == "REVOKED"
    assert seen(setup, "n", task="post") == [0, 1, 1, 2, 3, 3]
    wait_until(lambda: not setup.held() and not setup.locker.waiters())
