"""Ports and GPUs of this machine, held through file locks so that a dead job holds nothing."""

from __future__ import annotations

import os
import random
import socket
from collections.abc import Sequence
from pathlib import Path

from airflow_provider_distjob.frameworks.base import LOOPBACK
from airflow_provider_distjob.runtime.job_folder import try_lock

# Below the range that the kernel hands out, so no outgoing connection takes a port before its rank binds it.
_PORTS = range(20000, 32000)


class Leases:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self.descriptors: list[int] = []

    def take_port(self) -> int:
        for port in random.sample(_PORTS, len(_PORTS)):
            descriptor = try_lock(self._folder / f"port-{port}") if _is_free(port) else None
            if descriptor is not None:
                self.descriptors.append(descriptor)
                return port
        raise OSError(f"no port from {_PORTS.start} to {_PORTS.stop - 1} is free")

    def take_gpus(self, devices: Sequence[str], count: int) -> list[str]:
        """Hold ``count`` of the devices. If fewer are free, hold none and give the free ones."""
        held: dict[str, int] = {}
        for device in devices:
            if len(held) < count:
                descriptor = try_lock(self._folder / f"gpu-{device.replace('/', '_')}")
                if descriptor is not None:
                    held[device] = descriptor
        for descriptor in held.values():
            if len(held) == count:
                self.descriptors.append(descriptor)
            else:
                os.close(descriptor)
        return list(held)


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True
