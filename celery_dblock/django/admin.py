"""The admin's two pages. They read through the locks' own connections, and not the ORM's."""

import re
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, ClassVar, NamedTuple

from celery import current_app
from django.contrib import admin, messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import BadRequest, PermissionDenied
from django.core.paginator import Paginator
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path

from ..cli.listing import printable
from ..db import browsing, keys
from ..db.lanes import Waiter
from ..db.records import MICROSECONDS, Row
from ..db.store import Store
from ..errors import DBLockError
from ..locks.acquirer import Acquirer
from ..tasks.apps import acquirer_of
from ..waiting import endings
from . import models


class _Line(NamedTuple):
    id: str  # empty if the action does not apply to it
    cells: tuple[str, ...]


class _Listing(admin.ModelAdmin):  # type: ignore[type-arg]
    """A list with a search and pages, and one action that asks first."""

    headings: ClassVar[tuple[str, ...]]
    permission: ClassVar[str]
    count: Callable[[Store, str], int]
    read: Callable[[Store, str, int, int], Sequence[Any]]

    def line(self, row: Any) -> _Line:
        raise NotImplementedError

    def act(self, request: HttpRequest, acquirer: Acquirer, search: str) -> HttpResponse:
        """Asks, or acts if the request has the answer."""
        raise NotImplementedError

    def has_add_permission(self, *_: Any, **__: Any) -> bool:
        return False

    has_change_permission = has_delete_permission = has_add_permission

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.changelist_view)
        for alias in connections:  # on SQLite, the request's transaction would block the action
            view = transaction.non_atomic_requests(alias)(view)
        name = f"{self.opts.app_label}_{self.opts.model_name}_changelist"
        return [path("", view, name=name)]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        user: Any = request.user
        may_act = user.has_perm(f"{self.opts.app_label}.{self.permission}")
        if not self.has_view_permission(request) or (request.method == "POST" and not may_act):
            raise PermissionDenied
        search = request.GET.get("q", "").strip()
        try:
            acquirer = acquirer_of(current_app)
            if request.method == "POST":
                return self.act(request, acquirer, search)
            call = acquirer.manager.call
            paginator = Paginator(range(call(self.count, search)), self.list_per_page)
            page = paginator.get_page(request.GET.get("p"))
            offset = (page.number - 1) * self.list_per_page
            rows = call(self.read, search, offset, self.list_per_page) if paginator.count else []
        except DBLockError as error:
            self.message_user(request, printable(str(error)), messages.ERROR)
            return self.render(request, "base", [], status=503)
        numbers = list(paginator.get_elided_page_range(page.number))
        return self.render(
            request, "list", rows, search=search, page=page, numbers=numbers, may_act=may_act
        )

    def render(
        self, request: HttpRequest, name: str, rows: Sequence[Any], status: int = 200, **more: Any
    ) -> HttpResponse:
        request.current_app = self.admin_site.name
        lines = map(self.line, rows[: self.list_per_page])
        context = {
            **self.admin_site.each_context(request),
            "opts": self.opts,
            "title": str(self.opts.verbose_name_plural).capitalize(),
            "headings": self.headings,
            "lines": [_Line(line.id, tuple(map(printable, line.cells))) for line in lines],
            **more,
        }
        return TemplateResponse(request, f"admin/celery_dblock/{name}.html", context, status=status)

    def back(self, request: HttpRequest, text: str, level: int = messages.WARNING) -> HttpResponse:
        self.message_user(request, text, level)
        return HttpResponseRedirect(request.get_full_path())

    def done(self, request: HttpRequest, text: str, rows: Sequence[Any]) -> HttpResponse:
        tags = ", ".join(sorted({row.tag for row in rows}))
        LogEntry.objects.create(
            user_id=request.user.pk,
            content_type=ContentType.objects.get_for_model(self.model),
            object_repr=printable(tags[:200])[:200],
            action_flag=CHANGE,
            change_message=text,
        )
        return self.back(request, text, messages.SUCCESS)


@admin.register(models.Lock)
class LockAdmin(_Listing):
    headings = ("Tag", "State", "Task", "Task id", "Holder", "Held for", "Expires in")
    permission = "stop_lock"
    count = staticmethod(browsing.count_locks)
    read = staticmethod(browsing.locks)

    def line(self, row: Row) -> _Line:
        kind = keys.kind_of(row.key)
        if kind == keys.UNIQUE:
            state = "unique"
        elif not row.running:
            state = "cooldown"
        elif row.reserved:
            state = "reserved"
        else:
            state = "shared" if kind == keys.SHARE else "running"
        who = row.task_name or "-", row.task_id or "-", f"{row.host}:{row.pid}"
        times = _duration(row.now - row.acquired_at), _duration(row.free_at - row.now)
        # With the token, so that a page left open cannot stop the tag's next holder.
        is_task = row.task_id and state in ("running", "shared")
        return _Line(f"{row.key}:{row.token}" if is_task else "", (row.tag, state, *who, *times))

    def act(self, request: HttpRequest, acquirer: Acquirer, search: str) -> HttpResponse:
        if not (ids := _selected(request)):
            return self.back(request, "Select at least one holder.")
        found = acquirer.manager.call(browsing.locks_by_key, [i.rpartition(":")[0] for i in ids])
        if not (rows := [row for row in found if self.line(row).id in ids]):
            return self.back(request, "Those holders have ended. Nothing was stopped.")
        holders = _counted(len({row.owner for row in rows}), "holder")
        if "confirmed" not in request.POST:
            fields = [("selected", self.line(row).id) for row in rows]
            return self.render(request, "confirm", rows, title=f"Stop {holders}?", fields=fields)
        acquirer.stop(rows)
        text = f"Asked {holders} to stop. A lock stays held until its task has ended."
        return self.done(request, text, rows)


@admin.register(models.Waiter)
class WaiterAdmin(_Listing):
    headings = ("Tag", "State", "Task", "Task id", "Queue", "Waiting for")
    permission = "cancel_waiter"
    count = staticmethod(browsing.count_waiters)
    read = staticmethod(browsing.waiting)

    def line(self, row: Waiter) -> _Line:
        if row.claimed:
            state = "starting"
        elif row.stranded:
            state = "no worker runs it"
        else:
            wait = row.due_at - row.now
            state = f"due in {_duration(wait)}" if wait > 0 else "waiting"
        cells = row.task_name, row.task_id, row.queue, _duration(row.now - row.since)
        return _Line(row.attempt, (row.tag, state, *cells))

    def act(self, request: HttpRequest, acquirer: Acquirer, search: str) -> HttpResponse:
        call = acquirer.manager.call
        if "all" in request.POST:
            # The time of the question, so that the answer covers no waiter that came later.
            until = request.POST["all"] or str(call(Store.now))
            if not re.fullmatch(r"[0-9]{1,18}", until):
                raise BadRequest("'all' must be a time")
            attempts, fields = call(browsing.attempts_until, search, int(until)), [("all", until)]
        elif attempts := _selected(request):
            fields = [("selected", attempt) for attempt in attempts]
        else:
            return self.back(request, "Select at least one waiter.")
        if not (rows := call(browsing.waiting_by_attempt, attempts)):
            return self.back(request, "Those tasks no longer wait. Nothing was cancelled.")
        waiters = _counted(len({row.attempt for row in rows}), "waiter")
        if "confirmed" not in request.POST:
            more = max(0, len(rows) - self.list_per_page)
            title = f"Cancel {waiters}?"
            return self.render(request, "confirm", rows, title=title, fields=fields, more=more)
        endings.cancel(acquirer, rows)
        return self.done(request, f"Cancelled {waiters}.", rows)


def _selected(request: HttpRequest) -> list[str]:
    ids = request.POST.getlist("selected")
    if not all(text and text.isascii() and text.isprintable() for text in ids):
        raise BadRequest("'selected' must be a row's id")
    return ids


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _duration(microseconds: int) -> str:
    return str(timedelta(seconds=max(0, microseconds) // MICROSECONDS))
