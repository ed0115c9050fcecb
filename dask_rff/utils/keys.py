"""Names for the Dask tasks that the library creates.

The modules of `engine/` call this.
"""

from uuid import uuid4


def task_name(step: str) -> str:
    """Return a name that the dashboard shows as `rff-<step>`.

    Dask treats tasks with equal keys as the same task, so a random suffix makes the name unique.
    """
    return f"rff-{step}-{uuid4().hex}"
