import time

import celery
import pytest
from celery import chord

from tests.support.proxy import Proxy
from tests.support.timing import undisturbed
from tests.support.waiting import stays_true, wait_until

QUEUE = {"on_conflict": "queue"}


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_chord_of_a_hundred_completes_one_at_a_time_in_few_messages(deploy, broker):
    setup = deploy(QUEUE, task={"max_retries": 0}, workers=2, broker=broker)
    everything = chord([setup.job.s(seconds=0.05) for _ in range(100)], setup.task("plain").s())
    assert everything.delay().get(120) == ["k"] * 100
    assert setup.journal.most_at_once() == 1
    assert {event.retries for event in setup.journal.events("start")} == {0}
    assert setup.journal.count("arrived") <= 2 * 100


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_waiters_hold_up_no_other_tag_and_keep_their_queue_and_priority(deploy, broker):
    conf = {"task_routes": {"job": {"queue": "elsewhere"}}, "worker_prefetch_multiplier": 1}
    setup = deploy(QUEUE, concurrency=1, arguments=("-Q", "side"), broker=broker, conf=conf)
    lease = setup.locker.try_acquire("job:k")
    waiters = [setup.job.apply_async(queue="side", priority=3) for _ in range(8)]
    assert setup.job.apply_async((None, "other"), queue="side", priority=3).get(20) == "other"
    lease.release()
    assert [waiter.get(60) for waiter in waiters] == ["k"] * 8
    assert {event.priority for event in setup.journal.events("start")} == {3}


def test_a_burst_of_short_tasks_does_not_fill_the_slots_that_another_tag_needs(deploy):
    setup = deploy(QUEUE, concurrency=2)
    for _ in range(200):
        setup.job.delay(seconds=0.05)
    assert setup.job.delay(key="other").get(60) == "other"
    assert setup.journal.count("end") < 100


def test_a_waiter_is_not_starved_by_newcomers(deploy):
    setup = deploy(QUEUE, workers=2)
    setup.job.delay(gate="gate")
    setup.journal.wait("start")
    waiter = setup.job.delay()
    setup.until_waiting(1)
    for number in range(600):  # twice as fast as they can run
        setup.job.delay(seconds=0.1)
        if number == 30:
            setup.journal.open_gate()
        if waiter.ready():
            break
        time.sleep(0.05)
    assert waiter.state == "SUCCESS"
    assert setup.started()[1] == waiter.id


@pytest.mark.parametrize(
    ("pool", "broker"),
    [
        *((pool, "redis") for pool in ("prefork", "threads", "solo", "gevent", "eventlet")),
        *(("prefork", broker) for broker in ("rabbitmq", "quorum", "sqs")),
        ("gevent", "rabbitmq"),
    ],
)
def test_waiters_run_once_in_order_after_one_empty_run(deploy, pool, broker):
    setup = deploy(QUEUE, workers=2, pool=pool, broker=broker)
    with setup.locker.hold("job:k"):
        results = [setup.job.delay() for _ in range(20)]
        order = setup.until_waiting(20)
    results += [setup.job.delay() for _ in range(5)]
    assert [result.get(60) for result in results] == ["k"] * 25
    assert setup.started()[:20] == order
    assert len(setup.started()) == 25
    assert setup.journal.most_at_once() == 1
    assert setup.journal.count("arrived") <= 2 * 25
    assert setup.until_waiting(0) == []


def test_a_burst_to_one_slot_runs_in_the_order_of_sending(deploy):
    setup = deploy(QUEUE, concurrency=1, backend=None)
    with setup.locker.hold("job:k"):
        sent = [setup.job.delay().id for _ in range(200)]
        setup.until_waiting(200)
    setup.journal.wait("end", 200, timeout=120)
    assert setup.started() == sent


@pytest.mark.parametrize(
    ("broker", "low", "high", "conf"),
    [("redis", 9, 0, {}), ("rabbitmq", 1, 9, {"task_queue_max_priority": 9})]
    # Older versions ignore task_default_queue_type.
    + [("quorum", 1, 9, {})] * (celery.VERSION >= (5, 5)),
)
def test_an_urgent_task_runs_next_as_its_broker_would_rank_it(deploy, broker, low, high, conf):
    setup = deploy(QUEUE, broker=broker, conf=conf)
    with setup.locker.hold("job:k"):
        for _ in range(20):
            setup.job.apply_async(priority=low)
        setup.until_waiting(20)
        urgent = setup.job.apply_async(priority=high)
        assert setup.until_waiting(21)[0] == urgent.id
    assert setup.journal.wait("start").id == urgent.id


@pytest.mark.parametrize("holder", ["a task", "a locker"])
@pytest.mark.alone
def test_short_tasks_behind_a_long_holder_follow_it_closely(deploy, holder):
    setup = deploy(QUEUE, workers=2, backend=None)
    lease = setup.locker.try_acquire("job:k" if holder == "a locker" else "another")
    setup.job.delay(gate="gate")
    if holder == "a task":
        setup.journal.wait("start")  # or the other worker may start a short task first
    for _ in range(30):
        setup.job.delay(seconds=0.05)
    setup.until_waiting(30 + (holder == "a locker"))
    with undisturbed():
        setup.journal.open_gate()
        lease.release()
        freed_at = time.monotonic()
        assert setup.journal.wait("end", 31).at - freed_at < 2.5


def test_a_worker_sends_five_statements_a_second_at_most_however_many_wait(deploy, mysql):
    with Proxy(mysql.new_database()) as proxy:
        setup = deploy(QUEUE, url=proxy.url, backend=None, loglevel="WARNING")
        setup.job.delay(gate="gate")
        setup.journal.wait("start")
        for _ in range(600):
            setup.job.delay()
        setup.until_waiting(600, timeout=120)
        mysql.refresh_statistics(proxy.url)
        wait_until(
            lambda: (seen := proxy.requests) and stays_true(lambda: proxy.requests < seen + 7, 1)
        )
        before, rows_before = proxy.requests, mysql.status("Innodb_rows_read")
        assert stays_true(lambda: proxy.requests - before <= 50, 10)
        assert mysql.status("Innodb_rows_read") - rows_before < 600


def test_a_hand_over_does_not_wait_behind_the_brokers_backlog(deploy):
    setup = deploy(QUEUE, backend=None)
    with setup.locker.hold("job:k"):
        for _ in range(5):
            setup.job.delay()
        setup.until_waiting(5)
        for _ in range(1000):
            setup.task("naps").delay(0.05)
        before = setup.journal.count("nap")
    last = setup.journal.wait("end", 5, timeout=60)
    naps = sum(nap.at < last.at for nap in setup.journal.events("nap"))
    assert naps - before < min(300, (1000 - before) / 2)


def test_a_worker_with_a_free_slot_goes_first(deploy):
    setup = deploy(QUEUE, concurrency=1, backend=None, conf={"worker_prefetch_multiplier": 1})
    with setup.locker.hold("job:k"):
        setup.job.delay()
        setup.until_waiting(1)
        setup.job.delay(key="busy", gate="never")
        busy = setup.journal.wait("start", key="busy")
    assert stays_true(lambda: setup.held() == ["job:busy"], 2)
    setup.start(concurrency=1)
    assert setup.journal.wait("start", key="k").pid != busy.pid


def test_starts_keep_to_the_rate_limit_and_a_waiter_costs_one_more_token(deploy):
    setup = deploy(QUEUE, task={"rate_limit": "5/s"}, backend=None)
    with setup.locker.hold("job:k"):
        for _ in range(10):
            setup.job.delay()
        setup.until_waiting(10)
        held_at = time.monotonic()
    setup.journal.wait("end", 10)
    starts = [event.at for event in setup.journal.events("start")]
    assert all(at - held_at > number * 0.2 for number, at in enumerate(starts))
    assert setup.journal.count("arrived") == 20


def test_a_waiter_does_not_show_as_running_in_the_event_stream(deploy):
    setup = deploy(QUEUE, arguments=["-E"], broker="rabbitmq")
    lease, kinds = setup.locker.try_acquire("job:k"), []
    with setup.app.connection() as connection:
        receiver = setup.app.events.Receiver(connection, {"*": lambda e: kinds.append(e["type"])})
        with receiver.consumer_context(wakeup=False) as (its_connection, *_):
            setup.job.delay()
            setup.until_waiting(1)
            lease.release()
            while "task-succeeded" not in kinds:
                its_connection.drain_events(timeout=20)
    assert kinds == ["task-received", "task-received", "task-started", "task-succeeded"]


def test_a_task_that_blocks_for_a_tag_is_not_stuck_behind_a_waiter_that_needs_its_slot(deploy):
    tasks = {"job": {"lock": QUEUE, "rate_limit": "1/h"}, "blocks": {"lock": {"wait": 600}}}
    setup = deploy(tasks=tasks)
    with setup.locker.hold("job:k"):
        setup.job.delay()  # which uses the only token
        setup.until_waiting(1)
    wait_until(setup.held)
    assert setup.task("blocks").delay().get(20) == "k"
    assert len(setup.locker.waiters()) == 1


def test_an_idle_worker_takes_over_a_waiter_that_a_busy_one_has_fetched(deploy):
    setup = deploy(QUEUE, concurrency=1, backend=None)
    with setup.locker.hold("job:k"):
        setup.job.delay()
        setup.until_waiting(1)
        for seconds in [0.02] * 100 + [200] * 4:
            setup.task("naps").delay(seconds)
        setup.journal.wait("nap", 97)
        setup.task("naps").delay(200)
    setup.journal.wait("nap", 101)
    setup.start(concurrency=4)
    setup.journal.wait("end", timeout=10)


def test_hand_overs_do_not_starve_the_solo_pools_other_tasks(deploy):
    setup = deploy(QUEUE, pool="solo")
    with setup.locker.hold([f"job:{key}" for key in "abcde"]):
        for key in "abcde":
            setup.job.delay(key=key, seconds=1.3)
        setup.until_waiting(5)
    setup.journal.wait("start")
    setup.task("plain").delay().get(20)
    assert setup.journal.count("end") < 4


def test_waiters_on_many_tags_start_at_their_rate_limit_and_not_at_the_polls_pace(deploy):
    setup = deploy(QUEUE, task={"rate_limit": "1000/s"}, backend=None)
    with setup.locker.hold([f"job:{key}" for key in range(30)]):
        for key in range(30):
            setup.job.delay(key=key)
        setup.until_waiting(30)
    assert setup.journal.wait("end", 30).at - setup.journal.wait("start").at < 4
