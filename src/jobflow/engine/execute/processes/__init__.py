"""Handlers that run in a worker process or on an executor. Imported only when a job asks for that."""
