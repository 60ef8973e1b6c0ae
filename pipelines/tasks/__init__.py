"""What differs between tasks in the prepare job: how a file is read, and what is built from each example."""

import pkgutil

from keystitch.config.methods import Method
from keystitch.config.prepare import PrepareSettings
from keystitch.config.tasks import TASKS
from keystitch.pipelines.tasks.base import Task


def load_task(name: str, settings: PrepareSettings, method: Method) -> Task:
    return pkgutil.resolve_name(f"{__name__}.{TASKS[name].builder}")(settings, method)
