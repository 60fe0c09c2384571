"""A user's tests, for ``manage.py test``."""

from django.contrib.auth.models import Group
from django.db import connection, transaction
from django.test import SimpleTestCase, TestCase, TransactionTestCase

from celery_dblock import ConfigurationError, LeaseLost, LockHeld, get_locker

from .tasks import record


class WithoutADatabase(SimpleTestCase):
    def test_locks_exclude(self):
        self.assertTrue(get_locker().try_acquire("left held"))
        self.assertFalse(get_locker().try_acquire("left held"))


class InATransaction(TestCase):
    def test_a_fenced_task_runs_twice_after_a_write(self):
        Group.objects.create(name="first")
        self.assertEqual([record.apply([name]).get() for name in "ab"], [2, 3])

    def test_a_held_tag_refuses_the_task(self):
        lease = get_locker().try_acquire("ledger")
        self.addCleanup(lease.release)
        with self.assertRaises(LockHeld):
            record.apply(["a"]).get()

    def test_a_stale_holder_loses_only_its_own_block(self):
        Group.objects.create(name="kept")
        lease = get_locker().try_acquire("stale")
        get_locker().force_release("stale")
        with self.assertRaises(LeaseLost), transaction.atomic():
            Group.objects.create(name="lost")
            lease.fence(connection)
        self.assertEqual([group.name for group in Group.objects.all()], ["kept"])

    def test_the_tests_own_transaction_does_not_hide_a_missing_atomic(self):
        with get_locker().hold("a") as lease, self.assertRaisesRegex(ConfigurationError, "atomic"):
            lease.fence(connection)


class Committing(TransactionTestCase):
    def test_the_locks_are_in_the_test_database(self):
        self.assertEqual(record.apply(["a"]).get(), 1)
        self.assertTrue(get_locker().try_acquire("never released"))
        if connection.vendor != "sqlite":
            with connection.cursor() as cursor:
                cursor.execute("SELECT 1 FROM celery_dblock WHERE tag = 'never released'")
                self.assertTrue(cursor.fetchall())
