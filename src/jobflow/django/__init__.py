"""jobflow in a Django project. Add "jobflow.django" to `INSTALLED_APPS`, and name your jobs in `JOBFLOW`."""

from jobflow.django.clients import Client, get_client, get_engine, submit

__all__ = ["Client", "get_client", "get_engine", "submit"]
