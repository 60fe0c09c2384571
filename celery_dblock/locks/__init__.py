"""Leased row locks in an SQL database. Nothing here knows Celery."""
