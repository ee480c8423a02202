"""Keeps a local job's PyTorch on loopback.

PyTorch's rendezvous store listens on every interface, with no authentication, whatever ``MASTER_ADDR`` says.
The only way to narrow that is to hand it a socket that is already bound.
"""

import os
from typing import Any

from airflow_provider_distjob.runtime.ranks.import_hooks import after_import


def _bind_stores_to_loopback(distributed: Any) -> None:
    import socket

    store = getattr(distributed, "TCPStore", None)
    if store is None or "master_listen_fd" not in (store.__init__.__doc__ or ""):
        return
    original = store.__init__

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        given = {**dict(zip(("host_name", "port", "world_size", "is_master"), args)), **kwargs}
        is_ours = str(given.get("port")) == os.environ.get("MASTER_PORT") and given.get("host_name") == "127.0.0.1"
        if is_ours and given.get("is_master") and len(args) < 8 and "master_listen_fd" not in kwargs:
            with socket.socket() as listener:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                try:
                    listener.bind(("127.0.0.1", given["port"]))
                    kwargs["master_listen_fd"] = listener.detach()
                except OSError:
                    pass  # This process has a store there already, which PyTorch then shares.
        original(self, *args, **kwargs)

    store.__init__ = init


def keep_torch_on_loopback() -> None:
    if os.environ.get("MASTER_ADDR") == "127.0.0.1":
        after_import("torch.distributed", _bind_stores_to_loopback)
