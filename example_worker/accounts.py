from sqlalchemy import select

from celery_dblock import current_lease, single_instance

from .app import app
from .database import accounts, engine


@app.task
@single_instance(tag=["account:{source}", "account:{target}"], on_conflict="queue")
def transfer(source: int, target: int, cents: int) -> str:
    """It gets both accounts or neither, so opposite transfers take turns and never deadlock."""
    with engine.begin() as connection:
        balance = connection.scalar(select(accounts.c.cents).where(accounts.c.id == source))
        if balance < cents:
            return "not enough money"
        for account, change in ((source, -cents), (target, cents)):
            this_account = accounts.update().where(accounts.c.id == account)
            connection.execute(this_account.values(cents=accounts.c.cents + change))
        current_lease().fence(connection)
    return "transferred"
