# The example shop. Set MYSQL_PASSWORD for anything but a try-out.
name: celery-dblock-example

x-shop: &shop
  build:
    context: .
    dockerfile: example_worker/Dockerfile
  user: "10001"
  init: true
  environment:
    DATABASE_URL: mysql+pymysql://shop:${MYSQL_PASSWORD:-example}@mysql:3306/shop
    REDIS_URL: redis://redis:6379/0

x-service: &service
  <<: *shop
  restart: unless-stopped
  depends_on:
    seed:
      condition: service_completed_successfully
    redis:
      condition: service_healthy

services:
  mysql:
    image: mysql:8.4
    environment:
      MYSQL_DATABASE: shop
      MYSQL_USER: shop
      MYSQL_PASSWORD: ${MYSQL_PASSWORD:-example}
      MYSQL_RANDOM_ROOT_PASSWORD: "yes"
    ports: ["127.0.0.1:3306:3306"]
    volumes: ["mysql:/var/lib/mysql"]
    healthcheck:
      # Over TCP, which the image's first-start server does not listen on.
      test: [CMD, mysqladmin, ping, --host=127.0.0.1]
      interval: 5s
      start_period: 60s

  redis:
    image: redis:8
    ports: ["127.0.0.1:6379:6379"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s

  seed:
    <<: *shop
    command: [python, -m, example_worker.database]
    depends_on:
      mysql:
        condition: service_healthy

  worker:
    <<: *service
    command: [celery, -A, example_worker.app, worker, --concurrency=2, --loglevel=INFO]
    deploy:
      replicas: 2
    stop_grace_period: 1m
    healthcheck:
      test: [CMD-SHELL, "celery -A example_worker.app inspect ping --timeout 10 -d celery@$$(hostname)"]
      interval: 30s
      timeout: 20s

  beat:
    <<: *service
    command: [celery, -A, example_worker.app, beat, --schedule=/tmp/beat, --loglevel=INFO]
    healthcheck:
      test: [CMD, celery, -A, example_worker.app, dblock, check]
      interval: 60s

volumes:
  mysql:
