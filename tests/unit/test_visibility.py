import pytest
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from celery_dblock import current_lease, get_locker, signals, single_instance
from celery_dblock.opentelemetry import instrument
from tests.support.waiting import stays_true, wait_until

NAMES = ("acquired", "refused", "released", "lost")


@pytest.fixture(autouse=True)
def _disconnect(monkeypatch):
    for name in NAMES:
        monkeypatch.setattr(getattr(signals, f"lock_{name}"), "receivers", [])


@pytest.fixture
def go_through_everything(task, locker):
    @task(name="job")
    @single_instance(tag="customer:{key}", ttl=5, on_lost="continue")
    def job(key):
        if key == "loses":
            locker.force_release(current_lease().tag)
            wait_until(lambda: current_lease().lost)

    def go():
        assert job.apply(["fine"], task_id="1").successful()
        locker.try_acquire("customer:held")
        assert job.apply(["held"], task_id="2").state == "REVOKED"
        assert job.apply(["loses"], task_id="3").successful()

    return go


def test_signals_tell_each_event_and_a_failing_receiver_changes_nothing(
    go_through_everything, locker
):
    heard = []

    def receive(signal, sender, **details):
        heard.append((signal.name, sender.name, details.pop("task_id"), sorted(details)))
        raise RuntimeError

    for name in NAMES:
        getattr(signals, f"lock_{name}").connect(receive)
    go_through_everything()
    assert heard == [
        ("lock_acquired", "job", "1", ["tag", "token", "waited"]),
        ("lock_released", "job", "1", ["held", "tag", "token"]),
        ("lock_refused", "job", "2", ["holders", "outcome", "tag"]),
        ("lock_acquired", "job", "3", ["tag", "token", "waited"]),
        ("lock_lost", "job", "3", ["held", "tag", "token"]),
    ]
    assert [lock.tag for lock in locker.locks()] == ["customer:held"]


def test_metrics_are_labelled_by_task_and_never_by_tag(go_through_everything):
    reader = InMemoryMetricReader()
    provider = MeterProvider(metric_readers=[reader])
    instrument(provider)
    instrument(provider)
    go_through_everything()
    data = reader.get_metrics_data()
    points = {
        metric.name: metric.data.data_points[0]
        for scope in data.resource_metrics[0].scope_metrics
        for metric in scope.metrics
    }
    assert [points[f"dblock.{name}"].value for name in NAMES] == [2, 1, 1, 1]
    assert points["dblock.wait.duration"].count == points["dblock.hold.duration"].count == 2
    assert points["dblock.refused"].attributes == {"task": "job", "outcome": "skipped"}
    assert "customer" not in data.to_json()


def test_a_skip_is_one_log_line_whatever_the_tag(task, locker, caplog):
    @task
    @single_instance(tag="{text}")
    def job(text): ...

    locker.try_acquire(text := "a\nb\x1b[2J %s")
    with caplog.at_level("INFO", "celery_dblock"):
        job.apply([text])
    (line,) = [record.getMessage() for record in caplog.records if record.name == "celery_dblock"]
    assert line.isprintable()
    assert repr(text) in line


def test_a_span_has_its_own_tasks_outcome_and_wait(task, locker, go_through_everything):
    @task(name="inner")
    @single_instance(unique=True)
    def inner(): ...

    @task(name="outer")
    def outer():
        inner()
        inner.delay(), inner.delay()

    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
    instrument(MeterProvider())
    CeleryInstrumentor().instrument(tracer_provider=provider)
    try:
        go_through_everything()
        outer.apply().get()
    finally:
        CeleryInstrumentor().uninstrument()
    runs = [span.attributes for span in exporter.get_finished_spans() if "run/" in span.name]
    assert [run.get("dblock.outcome") for run in runs] == ["acquired", "skipped", "lost", None]
    assert 0 < runs[0]["dblock.wait.duration"] < 30


@pytest.mark.parametrize(("warn_after", "warns"), [(0.1, True), (None, False)])
def test_the_apps_locker_warns_of_a_long_hold_unless_told_not_to(app, caplog, warn_after, warns):
    app.conf.dblock_warn_after = warn_after
    with get_locker(app).hold("a\nb"):
        if warns:
            wait_until(lambda: r"'a\nb' is held by" in caplog.text)
        else:
            assert stays_true(lambda: "is held by" not in caplog.text, 1.5)
