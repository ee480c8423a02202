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
        self._ports: list[int] = []
        self._gpus: dict[str, int] = {}

    def descriptors(self, devices: Sequence[str]) -> list[int]:
        """Whoever inherits these holds the ports and those GPUs."""
        return [*self._ports, *(self._gpus[device] for device in devices if device in self._gpus)]

    def release_gpus(self, devices: Sequence[str]) -> None:
        for device in self._gpus.keys() & {*devices}:
            os.close(self._gpus.pop(device))

    def take_port(self) -> int:
        for port in random.sample(_PORTS, len(_PORTS)):
            descriptor = try_lock(self._folder / f"port-{port}") if _is_free(port) else None
            if descriptor is not None:
                self._ports.append(descriptor)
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
        self._gpus.update(held)
        if len(held) < count:
            self.release_gpus(list(held))
        return list(held)


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True
