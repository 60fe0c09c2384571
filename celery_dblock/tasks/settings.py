"""The ``dblock_*`` settings of an app."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

from ..compat import hide_settings
from ..django import project_settings
from ..errors import ConfigurationError
from ..values import DEFAULT_TABLE, DEFAULT_TTL, seconds

# Where a worker leaves its keeper's address: the one place that spawned pool children inherit too.
KEEPER_SETTING = "dblock_keeper_address"

_DEFAULTS: dict[str, Any] = {
    "dblock_url": None,
    "dblock_ttl": DEFAULT_TTL,
    "dblock_table": DEFAULT_TABLE,
    "dblock_create_table": True,
    "dblock_engine_options": None,
    "dblock_purge_every": 300,
    "dblock_unique_ttl": 600,
    "dblock_warn_after": 3600,
}
_KNOWN = (*_DEFAULTS, "dblock_database")
_UNSET = object()
# Settings that every app in this process takes instead of its own. The pytest fixture sets them.
forced: dict[str, Any] = {}
_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}

hide_settings("DBLOCK_(URL|KEEPER)")


@dataclass(frozen=True, repr=False)
class Settings:
    url: Any
    ttl: float
    table: str
    create_table: bool
    engine_options: Mapping[str, Any]
    purge_every: float | None
    unique_ttl: float
    warn_after: float | None

    @classmethod
    def read(cls, conf: Any, **overrides: Any) -> "Settings":
        url, ttl, table, create_table, engine_options, purge_every, unique_ttl, warn_after = (
            overrides.get(name) or setting(conf, name) for name in _DEFAULTS
        )
        if not url and not project_settings():
            raise ConfigurationError(
                "dblock_url is not set. Point it at a database that all workers share: "
                "app.conf.dblock_url = 'mysql://user:password@host/database' "
                "(in Django: CELERY_DBLOCK_URL, or 'celery_dblock.django' in INSTALLED_APPS)"
            )
        if hasattr(url, "dialect"):
            raise ConfigurationError(
                "dblock_url must be a URL: an Engine's connect_args and listeners cannot reach "
                "the lock keeper's process. Give its URL, and put its options in "
                "dblock_engine_options, where connect_args['password'] may be a function"
            )
        if not isinstance(engine_options, Mapping | None):
            raise ConfigurationError("dblock_engine_options must be a dict")
        settings = cls(
            url,
            seconds("dblock_ttl", ttl),
            table,
            truth("dblock_create_table", create_table),
            dict(engine_options or {}),
            _seconds_or_none("dblock_purge_every", purge_every),
            seconds("dblock_unique_ttl", unique_ttl),
            _seconds_or_none("dblock_warn_after", warn_after),
        )
        if url:
            return settings
        from ..django.databases import lock_settings  # Django is optional

        alias = setting(conf, "dblock_database")
        return replace(settings, **lock_settings(alias, settings.engine_options))


def has_database(conf: Any) -> bool:
    return bool(setting(conf, "dblock_url") or project_settings())


def _seconds_or_none(name: str, value: object) -> float | None:
    return None if str(value).strip().lower() in ("none", "") else seconds(name, value)


def setting(conf: Any, name: str) -> Any:
    value = conf.get(name, _UNSET)  # first, since it loads a lazy configuration
    if value is _UNSET:  # manage.py may never import the project's Celery app
        value = getattr(project_settings(), f"CELERY_{name.upper()}", _DEFAULTS.get(name))
    # Before Celery 5.7, Django's CELERY_DBLOCK_URL hides an assignment to app.conf.dblock_url.
    return forced.get(name, getattr(conf, "changes", {}).get(name, value))


def reject_misspelled(conf: Any) -> None:
    for key in conf:
        match = re.fullmatch(r"(?:celery_)?(dblock_\w+)", str(key).lower())
        if match and match[1] not in (*_KNOWN, KEEPER_SETTING, "dblock_broker_name"):
            raise ConfigurationError(f"{key} is not a setting; {suggest(match[1], _KNOWN)}")


def truth(name: str, value: object) -> bool:
    try:
        return _TRUTH[str(value).strip().lower()]
    except KeyError:
        raise ConfigurationError(f"{name} must be True or False; got {value!r}") from None


def suggest(wrong: object, known: Any) -> str:
    close = get_close_matches(str(wrong), known, n=1, cutoff=0.6)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(map(repr, known))}"
