"""The names of tasks."""

from uuid import uuid4


def task_name(step: str) -> str:
    """Return a name that the dashboard shows as rff-<step>, and that no other graph shares."""
    return f"rff-{step}-{uuid4().hex}"
