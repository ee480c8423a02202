"""Ports and GPUs of this machine. Each is held through a file descriptor, so that a dead job holds nothing."""

import contextlib
import os
import random
import socket
from collections.abc import Iterable, Sequence
from pathlib import Path

from airflow_provider_distjob.frameworks.layout import LOOPBACK
from airflow_provider_distjob.runtime.protocol.job_folder import try_lock

# These are below the ephemeral range, so no outgoing connection can take a port before its rank binds it.
_PORTS = range(20000, 32000)


class PortLeases:
    """A TCP port is leased by binding the UDP port of the same number, which the jobs of every folder and user see."""

    def __init__(self) -> None:
        self._held: dict[int, int] = {}

    @property
    def ports(self) -> list[int]:
        return list(self._held)

    def descriptors(self, ports: Iterable[int]) -> list[int]:
        """A process that inherits these keeps the leases alive."""
        return [self._held[port] for port in ports]

    def take(self) -> int:
        for port in random.sample(_PORTS, len(_PORTS)):
            with socket.socket(type=socket.SOCK_DGRAM) as lease, socket.socket() as probe, contextlib.suppress(OSError):
                lease.bind((LOOPBACK, port))
                probe.bind((LOOPBACK, port))
                self._held[port] = lease.detach()
                return port
        raise OSError(f"no port from {_PORTS.start} to {_PORTS.stop - 1} is free")

    def release(self, ports: Iterable[int]) -> None:
        for port in ports:
            os.close(self._held.pop(port))


class GpuLeases:
    """A GPU is leased by locking a file in the folder."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._held: dict[str, int] = {}

    def descriptors(self, devices: Sequence[str]) -> list[int]:
        """A process that inherits these keeps the leases alive."""
        return [self._held[device] for device in devices if device in self._held]

    def take(self, devices: Sequence[str], count: int) -> list[str]:
        """Lease ``count`` of the devices. If fewer are free, lease none and return the free ones."""
        taken: dict[str, int] = {}
        for device in devices:
            if len(taken) < count:
                descriptor = try_lock(self._folder / f"gpu-{device.replace('/', '_')}")
                if descriptor is not None:
                    taken[device] = descriptor
        self._held.update(taken)
        if len(taken) < count:
            self.release(list(taken))
        return list(taken)

    def release(self, devices: Sequence[str]) -> None:
        for device in self._held.keys() & {*devices}:
            os.close(self._held.pop(device))
