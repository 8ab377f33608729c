import json
import os
from pathlib import Path

import django

BASE_DIR = Path(__file__).parent
SECRET_KEY = "for tests"
DEBUG = True
ROOT_URLCONF = "shop.views"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["shop", "jobflow.django"]
DATABASES = {"default": json.loads(os.environ["DATABASE"])}
JOBFLOW = {"JOBS": "shop.jobs.JOBS", "FILES": BASE_DIR / "uploads", "ENGINE": {"sync_interval": 0.05}}
if django.VERSION >= (6,):
    TASKS = {"default": {"BACKEND": "jobflow.django.tasks.JobflowBackend", "QUEUES": ["default", "mail"]}}
