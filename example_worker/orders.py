from sqlalchemy import select

from celery_dblock import current_lease, single_instance

from . import gateway
from .app import app
from .database import engine, orders


@app.task(acks_late=True, reject_on_worker_lost=True)
@single_instance(tag="order:{order_id}", on_conflict="queue")
def settle(order_id: int) -> str:
    """Calls for one order take turns, so the second finds it settled."""
    lease = current_lease()
    this_order = orders.c.id == order_id
    with engine.connect() as connection:
        order = connection.execute(select(orders).where(this_order)).one()
    if order.state != "open":
        return f"already {order.state}"
    gateway.capture(order_id, order.cents, lease.token)
    with engine.begin() as connection:
        connection.execute(orders.update().where(this_order).values(state="settled"))
        lease.fence(connection)
    return "settled"


@app.task(ignore_result=True)
@single_instance(min_hold=4)
def settle_overdue() -> None:
    """Runs every 5 seconds; the cooldown keeps that true if a second beat is started."""
    with engine.connect() as connection:
        for order_id in connection.scalars(select(orders.c.id).where(orders.c.state == "open")):
            settle.delay(order_id)
