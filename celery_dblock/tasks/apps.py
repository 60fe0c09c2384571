"""Each Celery app's Locker."""

from functools import cached_property
from typing import Any, cast

from celery import Celery, current_app

from ..compat import running_task
from ..keeper.client import KeeperClient
from ..keeper.wire import Address
from ..locks.acquirer import Acquirer
from ..locks.locker import Locker, LockerOn
from ..locks.manager import LeaseManager, LocalManager
from ..waiting.broker import Broker
from . import events
from .settings import KEEPER_SETTING, Settings


class AppAcquirer(Acquirer):
    """Works through the keeper inside the app's worker, and on its own anywhere else."""

    on_event = staticmethod(events.receive)

    def __init__(self, app: Any, settings: Settings) -> None:
        super().__init__(
            settings.url, settings.table, settings.create_table, settings.engine_options
        )
        self._app = app
        self.settings = settings
        self.locker = LockerOn(self, settings.ttl)
        self.keeper: Address | None = None

    def use_keeper(self, address: Address | None) -> None:
        self.keeper = address
        self.owner_prefix = address.owner_prefix if address else ""
        self._earlier_processes, self._processes = self._processes, {}

    def current_task(self) -> tuple[str, str]:
        task = running_task()
        return (str(task.request.id or ""), task.name) if task else ("", "")

    @cached_property
    def broker(self) -> Broker:
        return Broker(self._app)

    def _new_manager(self) -> LeaseManager:
        if self.keeper:
            return KeeperClient(self.keeper)
        manager = cast(LocalManager, super()._new_manager())
        manager.renewer.long_holds.warn_after = self.settings.warn_after
        return manager


def get_locker(app: "Celery[Any] | None" = None) -> Locker:
    """The Locker that the app's tasks use, made from its ``dblock_*`` settings."""
    return acquirer_of(current_app if app is None else app).locker


def acquirer_of(app: Any) -> AppAcquirer:
    acquirer: AppAcquirer | None = getattr(app, "_dblock_acquirer", None)
    if acquirer and acquirer.keeper:
        return acquirer
    # Outside a worker the settings may change, as they do from one test to the next.
    settings = Settings.read(app.conf)
    if not acquirer:
        acquirer = app.__dict__.setdefault("_dblock_acquirer", AppAcquirer(app, settings))
    elif acquirer.settings != settings:
        acquirer = app._dblock_acquirer = AppAcquirer(app, settings)
    assert acquirer
    if address := app.conf.get(KEEPER_SETTING):
        acquirer.use_keeper(address)
    return acquirer
