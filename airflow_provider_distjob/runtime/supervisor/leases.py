"""Ports and GPUs of this machine, held through file locks so that a dead job holds nothing."""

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


class Leases:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._ports: dict[int, int] = {}
        self._gpus: dict[str, int] = {}

    def descriptors(self, ports: Iterable[int], devices: Sequence[str]) -> list[int]:
        """The lock descriptors of those ports and GPUs. A process that inherits them keeps the lease alive."""
        return [*(self._ports[port] for port in ports), *(self._gpus[one] for one in devices if one in self._gpus)]

    @property
    def ports(self) -> list[int]:
        return list(self._ports)

    def release_ports(self, ports: Iterable[int]) -> None:
        for port in ports:
            with contextlib.suppress(OSError):
                self._port_file(port).unlink()
            os.close(self._ports.pop(port))

    def release_gpus(self, devices: Sequence[str]) -> None:
        for device in self._gpus.keys() & {*devices}:
            os.close(self._gpus.pop(device))

    def take_port(self) -> int:
        for port in random.sample(_PORTS, len(_PORTS)):
            descriptor = try_lock(self._port_file(port)) if _is_free(port) else None
            if descriptor is None:
                continue
            # The lock counts only if the file still exists. Its last holder may have deleted it since it was opened.
            if os.fstat(descriptor).st_nlink:
                self._ports[port] = descriptor
                return port
            os.close(descriptor)
        raise OSError(f"no port from {_PORTS.start} to {_PORTS.stop - 1} is free")

    def take_gpus(self, devices: Sequence[str], count: int) -> list[str]:
        """Lease ``count`` of the devices. If fewer are free, lease none and return the free ones."""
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

    def _port_file(self, port: int) -> Path:
        return self._folder / f"port-{port}"


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True
