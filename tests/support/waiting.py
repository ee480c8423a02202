import time


def eventually(look, what, timeout=90):
    """Give the first true value of `look`. The timeout only keeps a broken test from hanging."""
    give_up = time.monotonic() + timeout
    while not (found := look()):
        assert time.monotonic() < give_up, f"never happened: {what}"
        time.sleep(0.1)
    return found
