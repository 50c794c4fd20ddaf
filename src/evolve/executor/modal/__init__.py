"""Runs candidates in Modal Sandboxes. Modal's client is imported only once an executor is entered."""

from evolve.executor.modal.executor import ModalExecutor, has_credentials
from evolve.executor.modal.upload import measure_upload_bytes

__all__ = ["ModalExecutor", "has_credentials", "measure_upload_bytes"]
