"""Each Celery app's Locker."""

from typing import Any

from celery import Celery, current_app
from celery._state import get_current_worker_task

from ..keeper.client import KeeperClient
from ..keeper.wire import Address
from ..locks.acquirer import Acquirer
from ..locks.locker import Locker
from ..locks.manager import LeaseManager
from .request import receive_receipt
from .settings import KEEPER_SETTING, Settings


class AppAcquirer(Acquirer):
    """Works through the keeper inside the app's worker, and on its own anywhere else."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(
            settings.url, settings.table, settings.create_table, settings.engine_options
        )
        self.settings = settings
        self.locker = Locker._sharing(self, settings.ttl)
        self.keeper: Address | None = None

    def use_keeper(self, address: Address | None) -> None:
        self.keeper = address
        self._owner_prefix = address.owner_prefix if address else ""
        self._earlier_processes, self._processes = self._processes, {}

    def current_task(self) -> tuple[str, str]:
        task = get_current_worker_task()
        return (str(task.request.id or ""), task.name) if task else ("", "")

    def send_receipt(self, number: int) -> None:
        """To the worker's main process, which is this one if there is no keeper."""
        manager = self.manager
        (manager.relay if isinstance(manager, KeeperClient) else receive_receipt)(number)

    def _new_manager(self) -> LeaseManager:
        return KeeperClient(self.keeper) if self.keeper else super()._new_manager()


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
        acquirer = app.__dict__.setdefault("_dblock_acquirer", AppAcquirer(settings))
    elif acquirer.settings != settings:
        acquirer = app._dblock_acquirer = AppAcquirer(settings)
    assert acquirer
    if address := app.conf.get(KEEPER_SETTING):
        acquirer.use_keeper(address)
    return acquirer
