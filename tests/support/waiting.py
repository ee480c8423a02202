import time


def eventually(look, what, timeout=180, longest_pause=0.5):
    """Give the first true value of `look`. The timeout only keeps a broken test from hanging."""
    give_up, pause = time.monotonic() + timeout, 0.05
    while not (found := look()):
        assert time.monotonic() < give_up, f"never happened: {what}"
        time.sleep(pause := min(1.3 * pause, longest_pause))
    return found
