"""Jobs as data, in a file or in a store, and the names that such data may use."""

from jobflow.config.definitions import build_job, make_definition
from jobflow.config.registry import Kind, Kinds, Registry, as_registry
from jobflow.config.store_urls import resolve_store
from jobflow.config.toml_file import load_jobs

__all__ = [
    "Kind",
    "Kinds",
    "Registry",
    "as_registry",
    "build_job",
    "load_jobs",
    "make_definition",
    "resolve_store",
]
