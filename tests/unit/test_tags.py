import dataclasses
import enum
from datetime import datetime
from decimal import Decimal
from uuid import UUID, uuid4

import pydantic
import pytest
from celery import Celery
from hypothesis import given
from hypothesis import strategies as st
from kombu.utils import json

from celery_dblock import ConfigurationError, SingleInstanceTask, current_lease, single_instance
from celery_dblock.tasks.options import Options
from celery_dblock.tasks.tags import Tagger

UNSET = object()


def body(a, b=2, *rest, c=UNSET, **more): ...


def tag(source, *args, **kwargs):
    return Tagger(Options(tag=source), body)("name", args, kwargs)[0].tag


def digest(*args, **kwargs):
    return Tagger(Options(include_args=True), body)("name", args, kwargs)[0].tag


class Order(pydantic.BaseModel):
    id: int
    note: str = ""


@dataclasses.dataclass
class Point:
    x: int


def test_a_template_sees_bound_arguments_with_defaults():
    assert tag("{a}-{b:03}-{{x}}", 1) == tag("{a}-{b:03}-{{x}}", b=2, a=1) == "1-002-{x}"
    assert tag("}}{a!r:>{b}}{{", "x", 5) == "}}{a!r:>{b}}{{".format(a="x", b=5)
    assert tag("{a.id}{a[id]}{b[0]}{more[k]}", {"id": 7}, [8], k=9) == "7789"
    assert tag("{a}", (1, {"y": 1, "x": 2})) == tag("{a}", [1, {"x": 2, "y": 1}])
    assert tag("{a}", {"p", "q", "r"}) == tag("{a}", {"r", "q", "p"})
    assert tag("{a}", "{b} <object at 0x1f>") == "{b} <object at 0x1f>"


def test_a_callable_gets_the_arguments_that_it_asks_for():
    assert tag(lambda b: f"{b}", 1) == "2"
    assert tag(lambda a, **_: f"{a}", 1, 5, z=3) == "1"
    assert tag(lambda x, y, **_: f"{x}{y}", a=1) == "12"
    assert tag(lambda *args, **kwargs: f"{args}", 1) == "(1, 2)"
    assert tag(lambda a: a, "<object at 0x1f>") == "<object at 0x1f>"


@pytest.mark.parametrize(
    ("source", "value", "problem"),
    [
        ("{a}", object(), "address"),
        ("{a!r}", print.__call__, "address"),
        ("{a}", [object()], "alike in every process"),
        (lambda a: f"x{a}", object(), "address"),
        ("{a}", "", "empty"),
        ("{a}", "x" * 4097, "4096"),
        ("{a.id}", {}, "does not fit"),
        (lambda a: None, 1, "must be text"),
    ],
)
def test_a_bad_tag_is_an_error(source, value, problem):
    with pytest.raises(ConfigurationError, match=problem):
        tag(source, value)


def test_calls_that_reach_the_worker_as_equal_share_a_digest():
    assert digest(1) == digest(a=1) == digest(1, 2) == digest(b=2.0, a=1)
    assert digest((1, 2), x=1, y=2) == digest([1, 2], y=2, x=1)
    assert digest({10: 0, 9: 0, "a": 0}) == digest({"a": 0, "9": 0, "10": 0})
    assert digest(Point(1)) == digest(Point(1))
    distinct = [1, "1", True, None, [1], {"1": 1}, 1.5, Decimal(1), UUID(int=1), b"1", Point(1)]
    assert len({digest(value) for value in distinct}) == len(distinct)
    assert "secret" not in digest("secret")
    with pytest.raises(ConfigurationError, match="alike in every process"):
        digest(object())


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
leaves |= st.datetimes(datetime(1990, 1, 1)) | st.uuids() | st.binary()
values = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.dictionaries(st.integers() | st.text(), inner)
    ),
    max_leaves=8,
)


@given(values)
def test_the_sender_and_the_worker_agree_on_the_digest(value):
    assert digest(value) == digest(json.loads(json.dumps(value)))


def test_a_str_enum_is_a_plain_tag(locker):
    class Tags(str, enum.Enum):
        IMPORT = "import"

    assert locker.try_acquire(Tags.IMPORT).tag == "import"
    assert locker.try_acquire("import") is None


@pytest.mark.parametrize("source", ["order:{order.id}", lambda order: f"order:{order.id}"])
def test_pydantic_arguments_are_models_in_both_spellings(task, source):
    def settle(order: Order):
        return current_lease().tag

    validates = (
        {"pydantic": True} if "pydantic" in Celery._task_from_fun.__code__.co_varnames else {}
    )
    decorated = task(single_instance(tag=source, include_args=True)(settle), name="a", **validates)
    based = task(
        settle, base=SingleInstanceTask, lock_tag=source, lock_include_args=True, **validates
    )
    orders = ({"id": "7"}, {"id": 7, "note": ""}, Order(id=7))
    (only,) = {locked.apply([order]).get() for locked in (decorated, based) for order in orders}
    assert only.startswith("order:7:")


def test_a_models_default_factories_and_rich_types_do_not_upset_the_digest():
    class Page(pydantic.BaseModel):
        url: pydantic.HttpUrl
        seen: UUID = pydantic.Field(default_factory=uuid4)

    assert digest(Page(url="https://example.com")) == digest(Page(url="https://example.com"))
    assert digest(Page(url="https://example.com")) != digest(Page(url="https://example.org"))
