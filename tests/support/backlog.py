"""Fills a waiters' table much faster than sends would."""

from sqlalchemy import create_engine, text

from celery_dblock.db import keys


def multiply(url, tag, powers_of_ten):
    """Copies the one waiter of a tag, so that 10 ** powers_of_ten wait there."""
    engine = create_engine(url)
    others = (
        "lane, tag_key, route, broker, task_key, series, tag, task_id, task_name, queue, policy, "
        "locks, stamps, priority, resumes, since, sent_at, due_at, ends_at, ending, message"
    )
    digits = " UNION ALL ".join(f"SELECT {digit} AS digit" for digit in range(1, 10))
    with engine.begin() as connection:
        first = "UPDATE celery_dblock_waiters SET attempt = :zeros WHERE lane LIKE :lane"
        connection.execute(text(first), {"zeros": "0" * 32, "lane": keys.digest(tag) + "%"})
    for place in range(1, powers_of_ten + 1):
        parts = f"SUBSTR(attempt, 1, {place - 1})", "digit", f"SUBSTR(attempt, {place + 1})"
        attempt = " || ".join(parts) if url.startswith("sqlite") else f"CONCAT({', '.join(parts)})"
        copy = (
            f"INSERT INTO celery_dblock_waiters (attempt, {others}) SELECT {attempt}, {others} "
            f"FROM celery_dblock_waiters, ({digits}) AS digits WHERE lane LIKE :lane"
        )
        with engine.begin() as connection:
            connection.execute(text(copy), {"lane": keys.digest(tag) + "%"})
    engine.dispose()
