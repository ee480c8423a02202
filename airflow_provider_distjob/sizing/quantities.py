"""Reads Kubernetes quantities such as ``500m`` and ``16Gi``."""

import re
from decimal import Decimal

_QUANTITY = re.compile(r"(\d+(?:\.\d*)?|\.\d+)(?:[eE]([+-]?\d{1,2})|([numkMGTPE]|[KMGTPE]i))?")
_UNITS = {
    **{unit: Decimal(1000) ** power for power, unit in enumerate("num kMGTPE", -3)},
    **{f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTPE", 1)},
}


def parse_quantity(quantity: str) -> Decimal:
    """The number that a Kubernetes quantity stands for. Anything else gives 0."""
    found = _QUANTITY.fullmatch(quantity)
    if not found:
        return Decimal(0)
    return Decimal(found[1]).scaleb(int(found[2] or 0)) * _UNITS[found[3] or " "]
