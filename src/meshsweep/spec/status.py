"""Statuses of a run, and the causes of those that did not complete."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from meshsweep.spec.secrets import without_secrets

STATUSES = ("init", "pending", "running", "completed", "oom", "timeout", "fail", "skipped")

STATUS_OF_CAUSE = {
    "device_oom": "oom",
    "host_oom": "oom",
    "time_limit": "timeout",
    "hang": "timeout",
    "collective_timeout": "timeout",
    "node_failure": "fail",
    "device_error": "fail",
    "network_error": "fail",
    "preempted": "fail",
    "cancelled": "fail",
    "rejected": "fail",
    "error": "fail",
    "disk_full": "fail",
}


@dataclass(frozen=True)
class Verdict:
    status: str
    cause: str = ""
    evidence: str = ""

    @staticmethod
    def failure(cause: str, evidence: str) -> "Verdict":
        return Verdict(STATUS_OF_CAUSE[cause], cause, without_secrets(evidence))


def is_device_oom(row: Mapping[str, Any]) -> bool:
    """An imported run may name no cause, and is then taken to have filled its device."""
    return bool(row.get("status") == "oom" and row.get("cause") != "host_oom")
