"""Tables, connections and all SQL. Nothing here knows Celery."""
