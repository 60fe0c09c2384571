"""Connection code of the kind that users write. It reads its state from a file, as keepers must."""

import time
from functools import partial
from pathlib import Path

from sqlalchemy import create_engine

from . import jobs


def read_token(path):
    print("fetching a token", flush=True)
    while (token := Path(path).read_text()) == "hang":
        time.sleep(0.01)
    return token


def token_options(path):
    return {"connect_args": {"password": partial(read_token, path)}}


def connect(url):
    """With the driver's defaults, so without a timeout."""
    dialect = (engine := create_engine(url)).dialect
    args, options = dialect.create_connect_args(engine.url)
    return dialect.connect(*args, **options)


def build(plan):
    """The usual app, with its password in the file "token"."""
    app = jobs.build(plan)
    app.conf.dblock_engine_options = token_options(Path(plan["folder"], "token"))
    return app
