"""Stands in for a payment service: a resource outside the database, which no fence can reach.

It remembers the highest token that it has seen for each order, and turns away lower ones. So a
worker that froze, lost its lock and woke up cannot undo the work of its successor.
"""

import time

from .cache import redis

_capture = redis.register_script("""
    if tonumber(ARGV[1]) < tonumber(redis.call('HGET', KEYS[1], 'token') or 0) then return 0 end
    redis.call('HSET', KEYS[1], 'token', ARGV[1], 'cents', ARGV[2])
    return 1
""")


class StaleToken(Exception):
    pass


def capture(order_id: int, cents: int, token: int) -> None:
    time.sleep(1)  # as slow as the real thing
    if not _capture(keys=[f"payment:{order_id}"], args=[token, cents]):
        raise StaleToken(f"a newer holder has handled order {order_id}")
