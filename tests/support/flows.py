"""An app whose tasks use flow control, declared as users write them."""

import subprocess
import time

from celery import Celery

from celery_dblock import Tag, current_lease, single_instance

from .journal import Journal

PLANS = {"free": 1, "pro": 3, "nonsense": "many"}


def build(plan):
    app = Celery("flows", set_as_current=False)
    app.conf.update(plan["conf"])
    journal = Journal(plan["folder"])

    def work(task, seconds=0, gate=None, **about):
        about |= {"id": task.request.id, "task": task.name, "retries": task.request.retries}
        journal.write("start", tokens=current_lease().tokens, **about)
        try:
            time.sleep(seconds)
            while gate and not journal.is_open(gate):
                time.sleep(0.01)
        finally:
            journal.write("end", **about)

    def task(**options):
        return lambda body: app.task(name=body.__name__, bind=True, shared=False, **options)(body)

    @task()
    @single_instance(tag=["account:{source}", "account:{target}"], on_conflict="queue")
    def transfer(self, source, target, **how):
        work(self, source=source, target=target, **how)

    tenant = Tag("team:{team}", limit=lambda team: PLANS[team.partition(" ")[0]])

    @task()
    @single_instance(tag=[Tag("exports", limit=4), tenant], on_conflict="queue")
    def export(self, team, **how):
        work(self, team=team, **how)

    for name, policy in (("index", "queue"), ("index_or_skip", "skip")):

        @app.task(name=name, bind=True, shared=False)
        @single_instance(tag=[Tag("index", shared=True), "document:{id}"], on_conflict=policy)
        def index(self, id, **how):
            work(self, **how)

    @task()
    @single_instance(tag="index", on_conflict="queue")
    def rebuild(self, **how):
        work(self, **how)

    @task(acks_late=True, reject_on_worker_lost=True)
    @single_instance(tag="ledger:{account}", ordered=True)
    def post(self, n, account="a", fails=0, **how):
        work(self, n=n, **how)
        if self.request.retries < fails:
            raise self.retry(countdown=0.2)

    for name, options in {
        "search": {"debounce": 1, "debounce_max": 3},
        "search_once": {"debounce": 1, "unique": True},
        "refresh": {"on_conflict": "coalesce"},
        "refresh_once": {"on_conflict": "coalesce", "unique": True},
    }.items():

        @app.task(name=name, bind=True, shared=False)
        @single_instance(tag="shop", **options)
        def trigger(self, n, **how):
            work(self, n=n, **how)

    @task(
        autoretry_for=(Exception,),
        default_retry_delay=0,
        acks_late=True,
        reject_on_worker_lost=True,
    )
    @single_instance(tag="build", on_conflict="replace", ttl=12)
    def compile(self, n, spawns=False, swallows=False, **how):
        if spawns:
            journal.write("spawned", child=subprocess.Popen(["sleep", "100"]).pid)
        while True:
            try:
                return work(self, n=n, **how)
            except BaseException:
                if not swallows:
                    raise

    @task()
    @single_instance(tag="site", on_conflict="queue", scope="chain")
    def step(self, name, then=None, countdown=0.5, **how):
        work(self, name=name, **how)
        if then == "fail":
            raise KeyError(name)
        if then == "retry" and not self.request.retries:
            raise self.retry(countdown=countdown)
        if then == "replace":
            return self.replace(self.si(name + "'"))

    @task(autoretry_for=(KeyError,), default_retry_delay=3)
    @single_instance(include_args=True, unique=True)
    def drain(self, items):
        work(self, left=len(items))
        items.pop()
        if not self.request.retries:
            raise KeyError

    for name, options in {"alert": {}, "alert_by_args": {"include_args": True}}.items():

        @app.task(name=name, shared=False)
        @single_instance(on_conflict="queue", **options)
        def alert(request, exc, traceback):
            journal.write("start", id=request.id)
            time.sleep(0.3)
            journal.write("end")

    @app.task(name="fails", shared=False)
    def fails():
        raise KeyError("as planned")

    @app.task(name="blocks", shared=False)
    def blocks(gate):
        journal.write("blocked")
        while not journal.is_open(gate):
            time.sleep(0.01)

    return app
