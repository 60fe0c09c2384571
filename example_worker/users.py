import json
import time

from sqlalchemy import select

from celery_dblock import LockHeld, SingleInstanceTask

from .app import app
from .cache import redis
from .database import engine, users


@app.task
def list_users() -> dict[str, object]:
    if cached := redis.get("users"):
        return {"users": json.loads(cached)}
    try:
        return {"users": rebuild_user_list()}  # a direct call takes the lock too
    except LockHeld:
        return {"try_again_in": 2}


@app.task(base=SingleInstanceTask, lock_tag="user list")
def rebuild_user_list() -> list[str]:
    with engine.connect() as connection:
        names = list(connection.scalars(select(users.c.name).order_by(users.c.id)))
    time.sleep(2)  # stands in for an expensive query
    redis.set("users", json.dumps(names), ex=60)
    return names
