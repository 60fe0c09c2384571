import time

from sqlalchemy import select

from celery_dblock import Tag, single_instance

from .app import app
from .database import engine, teams

EXPORTS_AT_ONCE = {"free": 1, "pro": 3}


def plan_limit(team_id: int) -> int:
    with engine.connect() as connection:
        return EXPORTS_AT_ONCE[connection.scalar(select(teams.c.plan).where(teams.c.id == team_id))]


@app.task
@single_instance(
    tag=[Tag("exports", limit=10), Tag("team:{team_id}", limit=plan_limit)], on_conflict="queue"
)
def export(team_id: int) -> dict[str, float]:
    """Ten at once in all, and for each team as many as its plan allows."""
    started_at = time.time()
    time.sleep(1)  # stands in for the work
    return {"started_at": started_at, "ended_at": time.time()}
