"""The fixtures that a test of every database server runs on."""

import pytest

REMOTE = [
    "mysql",
    pytest.param("mysqlclient", marks=pytest.mark.debian),
    pytest.param("mariadb", marks=pytest.mark.debian),
    "postgresql",
]
