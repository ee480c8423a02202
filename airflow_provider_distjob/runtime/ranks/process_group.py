"""Watches PyTorch's default process group, without importing torch."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.ranks import api, collectives, import_hooks


def report_use_of_torch(*, is_rank: bool) -> None:
    """Tell the node agent that torch is imported, and of each group. The task warns of ranks that trained alone."""
    if environment.STACK_INTERVAL in os.environ:
        collectives.notice_point_to_point_calls()
    if "GROUP_WORLD_SIZE" not in os.environ:
        return  # In a job of another framework, such as Horovod, the ranks have other ways to meet.
    import_hooks.intercept("torch.distributed.distributed_c10d", "init_process_group", _form_and_report)
    if is_rank:
        import_hooks.after_import("torch.distributed", lambda _: api.send("group", size=0))
        # torchrun names such a file, for the exception of a function that has its @record decorator.
        path = os.path.join(os.environ.get(environment.SCRATCH, ""), f"error-{api.rank()}.json")
        os.environ.setdefault("TORCHELASTIC_ERROR_FILE", path)


def _form_and_report(init_process_group: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    api.step_monitor().start()
    returned = init_process_group(*args, **kwargs)
    # On CPUs, Accelerate and so Trainer open a group with no backend unless told otherwise, and then never use it.
    caller = sys._getframe(2).f_globals.get("__name__")
    if caller != "accelerate.state" or kwargs.get("backend"):
        api.send("group", size=sys.modules["torch.distributed"].get_world_size())
    return returned


def has_process_group() -> bool:
    """This is safe to call while another thread is still importing torch."""
    is_initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", None)
    return bool(is_initialized and is_initialized())


def close_process_group(only_backend: str | None = None) -> None:
    """Shut down a process group that the user's code left open, which can otherwise abort a finished rank."""
    if has_process_group() and only_backend in (None, sys.modules["torch.distributed"].get_backend()):
        sys.modules["torch.distributed"].destroy_process_group()
