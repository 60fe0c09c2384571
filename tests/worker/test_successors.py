"""A successor is sent before its predecessor releases, and must not be turned away by it."""

import pytest
from celery import chain

SLOW_HANDLERS = {"linger": 0.02}


def test_two_hundred_chains_and_two_hundred_sends_after_get(deploy):
    setup = deploy(task=SLOW_HANDLERS, workers=2)
    for _ in range(200):
        assert chain(setup.job.s(), setup.job.s())().get(20) == "k"
    for _ in range(200):
        setup.job.delay().get(20)
    assert len(setup.journal.events("start")) == 600
    assert setup.journal.most_at_once() == 1


@pytest.mark.parametrize("backend", ["redis", "rpc", "database"])
def test_a_send_after_get_runs_on_any_backend(deploy, redis, tmp_path, backend):
    url = {"redis": redis.url, "rpc": "rpc://", "database": f"db+sqlite:///{tmp_path}/results"}
    broker = "rabbitmq" if backend == "rpc" else "redis"
    setup = deploy(task={"linger": 0.3}, backend=url[backend], broker=broker, workers=2)
    for _ in range(3):
        with pytest.raises(KeyError):
            setup.job.delay(then="fail").get(20, interval=0.01)
        result = setup.job.delay()
        assert result.get(20, interval=0.01) == "k"
        if backend != "rpc":
            result.forget()


def test_successors_run_without_any_result_backend(deploy):
    setup = deploy(task={"linger": 0.3}, backend=None, workers=2)
    chain(setup.job.s(key="chain"), setup.task("plain").s(), setup.job.s(key="chain")).delay()
    for then in ("retry", "replace"):
        setup.job.delay(key=then, then=then)
    setup.job.delay(key="send", then="send", seconds=1)
    for key in ("chain", "retry", "replace", "send"):
        setup.journal.wait("end", 2, key=key)
        assert setup.journal.most_at_once(key=key) == 1


def test_a_retry_and_a_replacement_deliver_their_results(deploy):
    setup = deploy(task={"linger": 0.3, "max_retries": 1}, workers=2)
    for then in ("retry", "replace"):
        assert setup.job.delay(key=then, then=then).get(20) == then
    assert [event.retries for event in setup.journal.events("start", key="retry")] == [0, 1]


def test_a_successor_with_a_limit_finds_its_predecessor_among_the_holders(deploy):
    setup = deploy({"limit": 2}, task={"linger": 0.2})
    assert setup.locker.try_acquire("job:k", limit=2)
    assert [setup.job.delay().get(20) for _ in range(5)] == ["k"] * 5
