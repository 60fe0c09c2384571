import functools
import inspect
from datetime import timedelta
from unittest import mock

import pytest
from celery import Celery, Task, _state, shared_task
from celery.worker.request import Request

from celery_dblock import (
    ConfigurationError,
    SingleInstanceTask,
    Tag,
    current_lease,
    get_locker,
    single_instance,
)

BAD_OPTIONS = [
    ({"tll": 5}, "tll is not an option; did you mean '.*ttl'"),
    ({"timeout": 5}, "did you mean '.*ttl'"),
    ({"on_conflict": "queued"}, "did you mean 'queue'"),
    ({"on_lost": "ignore"}, "choose from 'stop', 'continue'"),
    ({"ttl": 0}, "positive"),
    ({"ttl": timedelta(seconds=-1)}, "positive"),
    ({"ttl": float("inf")}, "ten years"),
    ({"ttl": "5m"}, "seconds"),
    ({"wait": True}, "seconds"),
    ({"limit": 1.5}, "whole number"),
    ({"unique": "maybe"}, "True or False"),
    ({"tag": ""}, "empty"),
    ({"tag": 5}, "template or a callable"),
    ({"tag": "order:{order}"}, "names no parameter.*did you mean 'order_id'"),
    ({"tag": "order:{}"}, "names no parameter"),
    ({"tag": "order:{order_id"}, "double a brace"),
    ({"tag": lambda a, b, c: ""}, "the tag callable takes"),
    ({"unique": True, "limit": 2}, "drop one"),
    ({"unique": True, "on_conflict": "replace"}, "drop one"),
    ({"ordered": True, "on_conflict": "skip"}, "implies on_conflict='queue'"),
    ({"ordered": True, "limit": 2}, "drop one"),
    ({"ordered": True, "debounce": 1}, "drop one"),
    ({"ordered": True, "wait": 1}, "drop one"),
    ({"debounce": 1, "on_conflict": "queue"}, "implies on_conflict='coalesce'"),
    ({"debounce_max": 5}, "needs a debounce"),
    ({"debounce": 9, "debounce_max": 5}, "needs a debounce"),
    ({"on_conflict": "replace", "on_lost": "continue"}, "drop one"),
    ({"on_conflict": "replace", "limit": 2}, "drop one"),
    ({"tag": Tag("a", shared=True), "min_hold": 1}, "drop one"),
    ({"tag": Tag("a", limit=2), "limit": 3}, "drop one"),
    ({"tag": []}, "must not be empty"),
    ({"tag": ["a", 5]}, "list of templates and Tags"),
    ({"tag": ["a", Tag("{order}")]}, "names no parameter"),
    ({"tag": [str(number) for number in range(101)]}, "up to 100 tags"),
    ({"limit": lambda a, b, c: 1}, "the limit callable takes"),
    ({"scope": "chains"}, "did you mean 'chain'"),
]


def settle(order_id):
    return current_lease().tag


@pytest.mark.parametrize(("options", "fix"), BAD_OPTIONS)
def test_a_bad_option_names_the_task_and_the_fix(task, options, fix):
    with pytest.raises(ConfigurationError, match=f"settle: .*{fix}"):
        single_instance(**options)(settle)
    prefixed = {f"lock_{name}": value for name, value in options.items()}
    with pytest.raises(ConfigurationError, match=f"settle: .*{fix}"):
        task(settle, base=SingleInstanceTask, lazy=False, **prefixed)
    with pytest.raises(ConfigurationError, match=f"Settle: .*{fix}"):
        type("Settle", (SingleInstanceTask,), {"run": staticmethod(settle), **prefixed})


@pytest.mark.parametrize("decorator", [single_instance, single_instance(tag="a")])
def test_the_wrong_order_shows_the_right_one_without_finalizing_the_app(app, task, decorator):
    with pytest.raises(ConfigurationError, match=r"@app.task\n    @single_instance"):
        decorator(task(settle))
    assert not app.finalized


def test_lock_options_without_the_base_class_are_an_error(task):
    with pytest.raises(ConfigurationError, match="base=SingleInstanceTask"):
        task(settle, lock_tag="a", lazy=False)


def test_a_body_that_would_outlive_the_call_is_an_error():
    async def coroutine(): ...

    def generator():
        yield

    for body in (coroutine, generator):
        with pytest.raises(ConfigurationError, match="after the release"):
            single_instance(body)


def test_a_decorator_in_between_locks_or_fails_but_is_never_silent(task):
    def careless(function):
        def wrapper(*args):
            return function(*args)

        return wrapper

    def careful(function):
        return functools.wraps(function)(careless(function))

    assert task(careful(single_instance("a")(settle)), name="careful")(1) == "a"
    hidden = task(careless(single_instance("a")(settle)), name="careless")

    @task
    @single_instance("other")
    def caller():
        hidden(1)

    for call in (lambda: hidden(1), caller, lambda: single_instance("a")(settle)(1)):
        with pytest.raises(ConfigurationError, match="would run without its lock"):
            call()


def test_each_form_of_the_decorator(task):
    forms = {
        "name": single_instance,
        "name ": single_instance(),
        "o:1": single_instance("o:{order_id}"),
        "n:1": single_instance(lambda order_id: f"n:{order_id}"),
        "w:1": single_instance(lambda number: f"w:{number}", wait=1),
    }
    for tag, form in forms.items():
        assert task(form(settle), name=tag if "name" in tag else f"task {tag}")(1) == tag


def test_the_argument_check_at_send_time_and_the_signature_survive(task):
    @task(bind=True, autoretry_for=(KeyError,))
    @single_instance
    def bound(self, order_id, *, force=False):
        """Its docstring."""

    assert str(inspect.signature(bound.run)) == "(order_id, *, force=False)"
    assert bound.__doc__ == "Its docstring."
    for locked in (bound, task(settle, base=SingleInstanceTask)):
        with pytest.raises(TypeError, match="missing 1 required"):
            locked.delay()


def test_a_class_based_task_locks_once_through_super(app):
    class Base(SingleInstanceTask):
        lock_tag = "n:{n}"
        autoretry_for = (KeyError,)

        def run(self, n):
            return current_lease().tag

    class Derived(Base):
        name = "derived"

        def run(self, n):
            return super().run(n + 1)

    class Decorated(Task):
        name = "decorated"

        @single_instance(tag=lambda n: f"d:{n}")
        def run(self, n):
            return current_lease().tag

    class WithMethod(Base):
        name = "method"

        def lock_tag(self, n):
            return f"{self.name}:{n}"

    tags = [app.register_task(cls()).apply([1]).get() for cls in (Derived, Decorated, WithMethod)]
    assert tags == ["n:1", "d:1", "method:1"]


def test_a_base_that_skips_super_and_annotations_cannot_bypass_the_lock(app, task):
    class Bypassing(Task):
        def __call__(self, *args, **kwargs):
            return self.run(*args, **kwargs)

    class Both(Bypassing, SingleInstanceTask): ...

    app.conf.task_annotations = {
        "annotated": {"lock_tag": "later {order_id}", "@run": lambda run: lambda *args: run(*args)}
    }
    assert task(single_instance("a")(settle), base=Bypassing, name="a")(1) == "a"
    assert task(settle, base=Both, name="b")(1) == "b"
    assert task(settle, base=Both, name="annotated")(1) == "later 1"


def test_a_shared_task_uses_the_settings_of_each_of_two_apps(tmp_path, monkeypatch):
    monkeypatch.setattr(_state, "_on_app_finalizers", set(_state._on_app_finalizers))
    shared_task(name="shared settle")(single_instance("a")(settle))
    apps = [Celery(name, set_as_current=False) for name in "ab"]
    for app in apps:
        app.conf.dblock_url = f"sqlite:///{tmp_path}/{app.main}.db"
    assert get_locker(apps[0]).try_acquire("a")
    states = [app.tasks["shared settle"].apply([1]).state for app in apps]
    assert states == ["REVOKED", "SUCCESS"]
    assert all("celery_dblock.purge" in app.tasks for app in apps)


def test_a_base_class_after_ours_keeps_its_overrides(task):
    calls = []

    class Theirs(Task):
        class Request(Request): ...

        def after_return(self, *_):
            calls.append("after_return")

    class Both(SingleInstanceTask, Theirs): ...

    locked = task(settle, base=Both)
    locked.apply([1]).get()
    assert calls == ["after_return"]
    assert issubclass(locked.Request, Theirs.Request)
    with mock.patch.object(Task, "apply_async") as patched_later:
        locked.delay(1)
    patched_later.assert_called_once()
