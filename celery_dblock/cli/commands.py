"""Each command: its options and what it prints."""

import gc
import os
import sys
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import click

from ..db import keys
from ..db.lanes import Waiter
from ..db.records import Row
from ..db.store import Store
from ..errors import ConfigurationError, DBLockError
from ..locks.acquirer import Acquirer
from ..tasks.settings import Settings, has_database
from ..values import DEFAULT_TABLE, seconds, valid_tag
from ..waiting import endings
from ..waiting.broker import Broker
from . import listing
from .check import diagnose
from .release import still_there, stop_and_free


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
    """Show what is held. PATTERN is part of a tag or a task's name, or a glob such as 'a:*'."""
    gc.disable()  # on a large table, it would take a third of the time and find nothing
    try:
        kinds = [keys.LOCK, keys.SHARE] + ([] if as_json else [keys.UNIQUE])
        rows = _acquirer().taken_rows(*kinds)
        if pattern:
            rows = [row for row in rows if _matches(row, pattern)]
        text = listing.as_json(rows) if as_json else listing.as_table(rows)
    finally:
        gc.enable()
    click.echo(text or "Nothing is held.", color=True)  # it is escaped: no codes to strip


@dblock.command("waiters")
@click.argument("pattern", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print each waiter, in a JSON array.")
def list_waiters(pattern: str | None, as_json: bool) -> None:
    """Show how many tasks wait for each tag. PATTERN is as for list, or a task's id."""
    rows = [row for row in _acquirer().waiting_rows() if not pattern or _matches(row, pattern)]
    text = listing.waiters_as_json(rows) if as_json else listing.waiters_as_table(rows)
    click.echo(text or "Nothing is waiting.", color=True)


@dblock.command()
@click.argument("task_id_or_pattern")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def cancel(task_id_or_pattern: str, yes: bool) -> None:
    """Drop waiters. They become REVOKED, and their canvases fail. '*' matches all."""
    if not task_id_or_pattern:
        raise click.UsageError("the pattern is empty; write '*' to cancel every waiter")
    acquirer, app = _acquirer(), _app()
    rows = [row for row in acquirer.waiting_rows() if _matches(row, task_id_or_pattern)]
    if not (count := len({row.attempt for row in rows})):
        raise click.ClickException(f"no waiter matches {task_id_or_pattern!r}")
    click.echo(listing.waiters_as_table(rows), color=True)
    if not yes:
        click.confirm(f"Cancel {count} waiter(s)?", abort=True)
    endings.cancel(acquirer, rows)
    if app:  # so that their states are stored even if no worker is up
        broker = Broker(app)
        while endings.Endings(app, acquirer, broker).finish([broker.name]):
            pass
    click.echo(f"Cancelled {count} waiter(s).")


@dblock.command()
def migrate() -> None:
    """Bring the tables to today's format. It is safe to repeat, and while workers run."""
    acquirer = _acquirer()
    acquirer.manager.call(Store.create_tables)
    database = acquirer.database
    click.echo(f"{database.table.fullname} and {database.waiters_table.fullname} are up to date.")


@dblock.command()
@click.argument("tag")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--force", is_flag=True, help="Free it at once, even while its holder runs.")
def release(tag: str, yes: bool, force: bool) -> None:
    """Stop TAG's holder and wait for it to end. Also ends the tag's cooldown and reservations."""
    acquirer = _acquirer()
    rows = acquirer.manager.call(Store.blockers, valid_tag(tag))
    if not rows:
        raise click.ClickException(f"{tag!r} is not held")
    click.echo(listing.as_table(rows))
    if not yes:
        risk = "Another copy may start before this one stops" if force else "Its task is stopped"
        click.confirm(f"Release it? {risk}", abort=True)
    # Only what was shown: the tag may have changed hands while the question was open.
    if not (rows := still_there(acquirer, rows)):
        raise click.ClickException(f"that holder of {tag!r} has gone; nothing was released")
    if force:
        acquirer.manager.call(Store.evict, rows)
    else:
        stop_and_free(acquirer, rows, partial(click.echo, err=True))
    click.echo(f"Released {tag!r}.")


@dblock.command()
@click.argument("tag")
@click.argument("command", nargs=-1, required=True)
@click.option("--wait", default="0", metavar="SECONDS", help="How long to wait for the tag.")
def run(tag: str, command: tuple[str, ...], wait: str) -> None:
    """Run a command while holding TAG. Write -- before the command.

    Exits with the command's status, or with 75 if the tag is held.
    """
    from .run import run_locked  # every celery command imports this module

    patience = seconds("--wait", wait, allow_zero=True)
    sys.exit(run_locked(_settings(), valid_tag(tag), patience, command))


@dblock.command()
def purge() -> None:
    """Delete the rows that have been free for over 10 seconds."""
    click.echo(f"Purged {_acquirer().purge()} row(s).")


@dblock.command()
def schema() -> None:
    """Print the tables' DDL. Connects to nothing."""
    database = _acquirer().database
    for table in (database.table, database.waiters_table):
        click.echo(database.ddl(table) + ";")


@dblock.command()
def check() -> None:
    """Test the connection, rights and table, and report settings that weaken the guarantees."""
    for finding in diagnose(_settings()):
        click.echo(f"{finding.level:8}{finding.text}")


def _matches(row: Row | Waiter, pattern: str) -> bool:
    names = row.tag, row.task_name
    return pattern == row.task_id or any(pattern in n or fnmatchcase(n, pattern) for n in names)


def _app() -> Any:
    return getattr(click.get_current_context().find_root().obj, "app", None)


def _acquirer() -> Acquirer:
    """Looking must not create a table: in the wrong database, it would show that all is free."""
    settings = _settings()
    return Acquirer(settings.url, settings.table, False, settings.engine_options)


def _settings() -> Settings:
    ctx, app = click.get_current_context(), _app()
    given = ctx.parent.params if ctx.parent else {}
    conf = app.conf if app else {}
    url = given["url"] or (None if has_database(conf) else os.environ.get("DBLOCK_URL"))
    if not url and not app:
        raise ConfigurationError("give --url, set DBLOCK_URL, or run 'celery -A app dblock'")
    return Settings.read(conf, dblock_url=url, dblock_table=given["table"])
