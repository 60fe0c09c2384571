"""Each command: its options and what it prints."""

import gc
import os
from fnmatch import fnmatchcase
from typing import Any

import click

from ..db import keys
from ..db.store import Store
from ..errors import ConfigurationError, DBLockError
from ..locks.locker import Locker
from ..tasks.settings import Settings
from ..values import DEFAULT_TABLE, valid_tag
from . import listing
from .check import diagnose


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DBLockError as error:
            raise click.ClickException(listing.printable(str(error))) from None


@click.group(cls=_Commands)
@click.option("--url", help="The lock database. Default: the app's dblock_url, or $DBLOCK_URL.")
@click.option("--table", help=f"The lock table. Default: the app's, or {DEFAULT_TABLE}.")
def dblock(url: str | None, table: str | None) -> None:
    """Inspect and manage the locks of celery-dblock."""


@dblock.command("list")
@click.argument("pattern", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print the locks as a JSON array.")
def list_locks(pattern: str | None, as_json: bool) -> None:
    """Show what is held. PATTERN is part of a tag, or a glob such as 'order:*'."""
    gc.disable()  # on a large table, it would take a third of the time and find nothing
    try:
        kinds = [keys.LOCK] if as_json else [keys.LOCK, keys.UNIQUE]
        rows = _locker()._acquirer.taken_rows(*kinds)
        if pattern:
            rows = [row for row in rows if pattern in row.tag or fnmatchcase(row.tag, pattern)]
        text = listing.as_json(rows) if as_json else listing.as_table(rows)
    finally:
        gc.enable()
    click.echo(text or "Nothing is held.", color=True)  # it is escaped: no codes to strip


@dblock.command()
@click.argument("tag")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def release(tag: str, yes: bool) -> None:
    """Free TAG whoever holds it. A task that still runs is stopped at its next renewal."""
    ask = _locker()._acquirer.manager.call
    rows = ask(Store.blockers, valid_tag(tag))
    if not rows:
        raise click.ClickException(f"{tag!r} is not held")
    click.echo(listing.as_table(rows))
    if not yes:
        click.confirm("Release it? Another copy may start before this one stops", abort=True)
    # Only what was shown: the tag may have changed hands while the question was open.
    if not ask(Store.evict, rows):
        raise click.ClickException(f"that holder of {tag!r} has gone; nothing was released")
    click.echo(f"Released {tag!r}.")


@dblock.command()
def purge() -> None:
    """Delete the rows that have been free for over 10 seconds."""
    click.echo(f"Purged {_locker().purge()} row(s).")


@dblock.command()
def schema() -> None:
    """Print the tables' DDL. Connects to nothing."""
    database = _locker()._acquirer.database
    for table in (database.table, database.waiters_table):
        click.echo(database.ddl(table) + ";")


@dblock.command()
def check() -> None:
    """Test the connection, rights and table, and report settings that weaken the guarantees."""
    for finding in diagnose(_locker(may_create=True)):
        click.echo(f"{finding.level:8}{finding.text}")


def _locker(may_create: bool = False) -> Locker:
    """Looking must not create a table: in the wrong database, it would show that all is free."""
    ctx = click.get_current_context()
    given = ctx.parent.params if ctx.parent else {}
    app = getattr(ctx.find_root().obj, "app", None)
    conf = app.conf if app else {}
    url = given["url"] or conf.get("dblock_url") or os.environ.get("DBLOCK_URL")
    if not url and not app:
        raise ConfigurationError("give --url, set DBLOCK_URL, or run 'celery -A app dblock'")
    settings = Settings.read(conf, dblock_url=url, dblock_table=given["table"])
    return Locker(
        settings.url,
        table=settings.table,
        create_table=may_create and settings.create_table,
        engine_options=settings.engine_options,
    )
