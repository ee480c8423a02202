"""The files in which the supervisor of a Ray job keeps its status and logs, in the log folder that Ray serves.

Ray sends a whole file for each request, so each log is split into short segments.
"""

SEGMENT_BYTES = 128 * 1024
FOLDER = "distjob"
SETTINGS_FILE = "distjob_settings.json"
PLAN_FILE = "distjob_plan.json"
ENV_FILE = "distjob_env.json"


def status_file(submission: str) -> str:
    return f"{FOLDER}/{submission}/status.json"


def segment_file(submission: str, replica: str, offset: int) -> str:
    return f"{FOLDER}/{submission}/{replica}.{offset // SEGMENT_BYTES}.log"


def stop_request(submission: str) -> str:
    """The id of a job that exists only to hold a cancel. Ray's own stop is lost on a job that is still pending."""
    return f"{submission}-stop"


def size_request(submission: str, revision: int) -> str:
    """The id of a Ray job that holds one revision of the size. Ray accepts an id only once, which settles any race."""
    return f"{submission}-size-{revision}"
