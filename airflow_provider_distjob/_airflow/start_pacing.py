"""Spreads the starts of job triggers, of which Airflow creates thousands at once when a triggerer takes over."""

import asyncio
import time

STARTS_PER_SECOND = 1000
_next_start = 0.0


async def until_turn_to_start() -> None:
    """Starting a trigger takes about half a millisecond, so this leaves half of the event loop to the others."""
    global _next_start
    now = time.monotonic()
    start = max(now, _next_start)
    _next_start = start + 1 / STARTS_PER_SECOND
    if start > now:
        await asyncio.sleep(start - now)
