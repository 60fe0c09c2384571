"""What the migration does to the database."""

from typing import Any

from celery import current_app
from django.db.migrations.operations.base import Operation

from ..db.database import Database
from ..tasks.settings import setting
from .databases import connection_named, source_of


class CreateTables(Operation):
    """Runs the DDL that workers run, so that tables which exist already stay as they are."""

    def describe(self) -> str:
        return "Create the tables of locks and waiters, unless they exist"

    def state_forwards(self, *_: Any) -> None:
        """The models do not describe the tables."""

    def database_forwards(self, app_label: str, schema_editor: Any, *_: Any) -> None:
        conf, connection = current_app.conf, schema_editor.connection
        if setting(conf, "dblock_url"):
            return
        if connection.alias == connection_named(setting(conf, "dblock_database")).alias:
            database = Database(source_of(connection)[0], setting(conf, "dblock_table"), False, {})
            for table in (database.table, database.waiters_table):
                schema_editor.execute(database.ddl(table), None)

    def database_backwards(self, *_: Any) -> None:
        """The tables stay: workers may be using them, and each waiter is a task still to run."""
