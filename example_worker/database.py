"""The shop's own tables. They share a database with the locks, which is what allows fencing."""

import os

from sqlalchemy import Column, Integer, MetaData, NullPool, String, Table, create_engine

engine = create_engine(os.environ["DATABASE_URL"], poolclass=NullPool)
metadata = MetaData()

users = Table(
    "users",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", String(100), nullable=False),
)
orders = Table(
    "orders",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("cents", Integer, nullable=False),
    Column("state", String(10), nullable=False, default="open"),
)
accounts = Table(
    "accounts",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("cents", Integer, nullable=False),
)
teams = Table(
    "teams",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("plan", String(10), nullable=False),
)


def seed() -> None:
    metadata.create_all(engine)
    with engine.begin() as connection:
        if connection.execute(users.select()).first() is None:
            connection.execute(users.insert(), [{"name": "first user"}, {"name": "second user"}])
            connection.execute(orders.insert(), [{"cents": cents} for cents in (1999, 450, 12000)])
        if connection.execute(teams.select()).first() is None:
            connection.execute(accounts.insert(), [{"cents": 1000}, {"cents": 1000}])
            connection.execute(teams.insert(), [{"plan": "free"}, {"plan": "pro"}])


if __name__ == "__main__":
    seed()
