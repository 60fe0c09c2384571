"""Celery's message signing, which the table must not get around."""

import pytest
import trustme
from kombu.serialization import registry
from sqlalchemy import create_engine, text

from tests.support import jobs


def build(plan):
    app = jobs.build(plan)
    app.setup_security()
    return app


@pytest.fixture
def signing(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_disabled_content_types", set(registry._disabled_content_types))
    monkeypatch.setattr(registry, "_default_encode", registry._default_encode)
    monkeypatch.setattr(registry, "_default_content_type", registry._default_content_type)
    issued = trustme.CA().issue_cert("worker", key_type=trustme.KeyType.RSA)
    issued.private_key_pem.write_to_path(key := tmp_path / "worker.key")
    issued.cert_chain_pems[0].write_to_path(certificate := tmp_path / "worker.pem")
    return {
        "security_key": str(key),
        "security_certificate": str(certificate),
        "security_cert_store": str(certificate),
        "task_serializer": "auth",
        "accept_content": ["auth"],
    }


@pytest.mark.parametrize("lock", [{"on_conflict": "queue"}, {"ordered": True}])
def test_a_signed_waiter_runs_and_an_altered_one_does_not(deploy, signing, lock):
    setup = deploy(lock, conf=signing, builder=f"{__name__}:build", backend=None)
    with setup.locker.hold("job:k"):
        setup.job.delay(1)
        setup.until_waiting(1)
        with create_engine(setup.plan["conf"]["dblock_url"]).begin() as connection:
            head = connection.scalar(text("SELECT message FROM celery_dblock_waiters")).split(
                b"\n"
            )[0]
            plain = head.replace(b"application/data", b"application/json") + b"\n[[666], {}, {}]"
            connection.execute(text("UPDATE celery_dblock_waiters SET message = :m"), {"m": plain})
        setup.job.delay(2)
        setup.until_waiting(2)
    setup.until_waiting(0)
    setup.journal.wait("end")
    assert [event.n for event in setup.journal.events("start")] == [2]
