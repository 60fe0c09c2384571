"""Each Celery app's Locker."""

from typing import Any

from celery import Celery, current_app
from celery._state import get_current_worker_task

from ..keeper.client import KeeperClient
from ..keeper.wire import Address
from ..locks.custody import Custody
from ..locks.locker import Locker
from .request import receive_receipt
from .settings import KEEPER_SETTING, Settings


class AppLocker(Locker):
    """Works through the keeper inside the app's worker, and on its own anywhere else."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(
            settings.url,
            ttl=settings.ttl,
            table=settings.table,
            create_table=settings.create_table,
            engine_options=settings.engine_options,
        )
        self.settings = settings
        self.keeper: Address | None = None

    def use_keeper(self, address: Address | None) -> None:
        self.keeper = address
        self._earlier_processes, self._processes = self._processes, {}

    def send_receipt(self, number: int) -> None:
        """To the worker's main process, which is this one if there is no keeper."""
        custody = self._custody
        (custody.relay if isinstance(custody, KeeperClient) else receive_receipt)(number)

    def _new_custody(self) -> Custody:
        return KeeperClient(self.keeper) if self.keeper else super()._new_custody()

    def _current_task(self) -> tuple[str, str]:
        task = get_current_worker_task()
        return (str(task.request.id or ""), task.name) if task else ("", "")


def get_locker(app: "Celery[Any] | None" = None) -> Locker:
    """The Locker that the app's tasks use, made from its ``dblock_*`` settings."""
    return app_locker(current_app if app is None else app)


def app_locker(app: Any) -> AppLocker:
    locker: AppLocker | None = getattr(app, "_dblock_locker", None)
    if locker and locker.keeper:
        return locker
    # Outside a worker the settings may change, as they do from one test to the next.
    settings = Settings.read(app.conf)
    if not locker:
        locker = app.__dict__.setdefault("_dblock_locker", AppLocker(settings))
    elif locker.settings != settings:
        locker = app._dblock_locker = AppLocker(settings)
    assert locker
    if address := app.conf.get(KEEPER_SETTING):
        locker.use_keeper(address)
    return locker
