"""For ``python -m unittest``: Django as it is in production, with no test runner."""

import unittest
from contextlib import suppress

import django

django.setup()

from django.contrib.auth.models import Group  # noqa: E402
from django.db import connection, connections, transaction  # noqa: E402

from celery_dblock import ConfigurationError, LeaseLost, StoreUnavailable, get_locker  # noqa: E402


class Fence(unittest.TestCase):
    def setUp(self):
        Group.objects.all().delete()
        self.locker, self.tags = get_locker(), [self.id(), "second"]
        self.lease = self.locker.try_acquire(self.tags)
        self.addCleanup(self.lease.release)

    def test_a_holder_commits_and_keeps_its_rows_until_then(self):
        with transaction.atomic():
            Group.objects.create(name="a")
            self.lease.fence(connection)
            with self.assertRaisesRegex(StoreUnavailable, "open transaction"):
                self.locker.force_release("second")
        self.assertEqual(Group.objects.count(), 1)

    def test_a_stale_holder_cannot_commit_even_if_it_swallows_the_error(self):
        self.locker.force_release("second")
        committed = []
        with transaction.atomic():
            Group.objects.create(name="outer")
            transaction.on_commit(lambda: committed.append(True))
            with suppress(LeaseLost), transaction.atomic():
                Group.objects.create(name="inner")
                self.lease.fence(connection)
        self.assertEqual((Group.objects.count(), committed), (0, []))

    def test_a_released_lease_cannot_commit(self):
        self.lease.release()
        with transaction.atomic():
            Group.objects.create(name="a")
            with self.assertRaisesRegex(LeaseLost, "released"):
                self.lease.fence(connection)
        self.assertEqual(Group.objects.count(), 0)

    def test_it_needs_atomic(self):
        with self.assertRaisesRegex(ConfigurationError, "inside transaction.atomic"):
            self.lease.fence(connection)

    def test_another_database_is_an_error_that_says_so(self):
        for alias in ("without_tables", "with_tables", "sqlite"):
            with self.subTest(alias), transaction.atomic(alias):
                with self.assertRaisesRegex(ConfigurationError, f"'{alias}' .*another database"):
                    self.lease.fence(connections[alias])
                self.assertTrue(transaction.get_rollback(alias))
        self.lease.check()

    def test_locks_are_outside_the_transaction(self):
        with transaction.atomic():
            inside = self.locker.try_acquire("inside")
            self.addCleanup(inside.release)
            transaction.set_rollback(True)
        self.assertIn("inside", [lock.tag for lock in self.locker.locks()])
