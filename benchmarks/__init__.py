"""Times celery_dblock beside its peers. Contenders take turns, so that drift hits all alike."""
