"""What `make test` leaves to `make test-all`, so that CI ends within 45 minutes on two cores."""

from pathlib import Path

_SLOW = set(Path(__file__).with_name("slow.txt").read_text().splitlines())


def is_left_out(item):
    folder, given = item.path.parent.name, getattr(getattr(item, "callspec", None), "params", {})
    is_shared, on_a_cluster = folder in ("conformance", "live", "cli"), given.get("site", "local") != "local"
    if item.nodeid in _SLOW:
        return True
    if given.get("deferrable") is False and (on_a_cluster or not is_shared):
        return True
    if once_on := item.get_closest_marker("once_on"):
        return given["site"] not in once_on.args
    return is_shared and on_a_cluster and not item.get_closest_marker("everywhere")
