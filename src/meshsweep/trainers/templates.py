"""Python that runs in a job's own environment lives in files of its own, where ruff sees it."""

from pathlib import Path


def template(beside: str, name: str) -> str:
    """The source of `templates/NAME.py`, in the folder of the module whose `__file__` is `beside`."""
    return (Path(beside).with_name("templates") / f"{name}.py").read_text(encoding="utf-8")
