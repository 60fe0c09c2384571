from types import SimpleNamespace

import pytest

from tests.chaos import checker
from tests.chaos.run import run


@pytest.mark.alone
def test_a_short_seeded_run_violates_nothing(tmp_path):
    assert run(tmp_path, seed=7, sections=600, faults=10) == []


def test_the_checker_catches_a_broken_lock(tmp_path):
    violations = run(tmp_path, seed=7, sections=300, faults=0, broken=True)
    assert {"overlap", "lost update"} <= {violation.partition(":")[0] for violation in violations}


def section(token, start, end, tag="skip:0", worker="a"):
    about = {"tag": tag, "token": token * 10**6, "worker": worker, "id": str(token)}
    return [{"kind": "start", "at": start, **about}, {"kind": "work", "at": end, **about}]


def sent(task, at):
    about = {"task": task, "tag": f"{task}:0", "id": "x", "limited": False}
    return [{"kind": "sent", "at": at, "before": at, **about}]


FREEZE = [{"kind": "freeze", "worker": "a", "since": 2, "at": 8}]
STILL_HELD = [{"kind": "locks", "at": 99, "held": [("skip:0", 10**6)], "final": False}]


@pytest.mark.parametrize(
    ("events", "state", "expected"),
    [
        (section(1, 1, 2) + section(3, 3, 4), "SUCCESS", []),
        (section(1, 1, 9) + section(3, 3, 4, worker="b"), "SUCCESS", ["overlap"]),
        (section(1, 1, 9) + section(3, 3, 4, worker="b") + FREEZE, "SUCCESS", []),
        (section(2, 2, 3) + section(1, 4, 5), "SUCCESS", ["falling token"]),
        (section(1, 1, 2) + STILL_HELD, "SUCCESS", ["leaked lock"]),
        (sent("skip", 1), "PENDING", ["vanished task"]),
        (sent("queue", 1), "REVOKED", ["vanished task"]),
        (section(1, 1, 3, "coalesce:0") + sent("coalesce", 2), "REVOKED", ["vanished trigger"]),
    ],
)
def test_the_checker_names_each_kind_of_violation(events, state, expected):
    found = checker.check([SimpleNamespace(**event) for event in events], [], {"x": state}, 0)
    assert [violation.partition(":")[0] for violation in found] == expected
