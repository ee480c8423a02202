"""Reads why an actor died from the error that Ray raises for its calls, and which nodes are about to."""

from __future__ import annotations

import textwrap

import ray

from airflow_provider_distjob.runtime.protocol.redaction import job_redactor

_MAX_REASON = 450


def death_reason(error: Exception) -> str:
    """Ray's reason on one line, without the ids that come before it and the advice that follows it."""
    text = str(job_redactor()(str(error))).removeprefix(ray.exceptions.ActorDiedError.BASE_ERROR_MSG)
    lines = [line for line in text.splitlines() if not line.startswith("\t")]
    return textwrap.shorten(" ".join(lines), _MAX_REASON).rstrip(".") or type(error).__name__


def is_node_loss(error: Exception) -> bool:
    is_unreachable = isinstance(error, ray.exceptions.ActorUnavailableError) or getattr(error, "preempted", False)
    return is_unreachable or "node has died" in str(error) or "node was terminated" in str(error)


def draining_nodes() -> set[str]:
    """The ids of the nodes that have been given notice. Ray has no public call for this, so a failure means none."""
    try:
        return set(ray._private.state.state.get_draining_nodes())
    except Exception:
        return set()
