FROM python:3.13-slim
WORKDIR /srv
COPY pyproject.toml README.md ./
COPY celery_dblock celery_dblock
RUN pip install --no-cache-dir . "celery[redis]" && rm -r celery_dblock
COPY example_worker example_worker
RUN useradd --uid 10001 --create-home shop
USER shop
