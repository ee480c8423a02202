"""The names of the variables through which a job is told about itself."""

JOB_ID = "DISTJOB_JOB_ID"
NONCE = "DISTJOB_NONCE"
CHECKPOINT_DIR = "DISTJOB_CHECKPOINT_DIR"

LOG_DIR = "DISTJOB_LOG_DIR"
ROLE = "DISTJOB_ROLE"
INDEX = "DISTJOB_INDEX"

SCRATCH = "DISTJOB_SCRATCH"
"""A folder for the files that a framework's script makes."""

WORKER = "DISTJOB_WORKER"
"""The replica that a rank is on, where its output goes to the launcher's log."""

IP = "DISTJOB_IP"
"""The node's address, on a cluster."""

COLLECTOR = "DISTJOB_COLLECTOR"
"""The address and the port at which a launcher's node takes the output of its ranks."""

ON_RAY = "DISTJOB_ON_RAY"
"""Set where the job is on a Ray cluster."""

REAL_HOME = "DISTJOB_REAL_HOME"
"""A private Ray runs with a home of its own. Its workers get this one back."""

STARTED_FILE = "DISTJOB_STARTED_FILE"
"""A node makes this file once it has stopped waiting for the others."""

READY_DIR = "DISTJOB_READY_DIR"
"""Each rank of a function job makes a file here once its imports are done."""

SIZE_FILE = "DISTJOB_SIZE_FILE"
"""Set in a job that can be resized."""

STACK_INTERVAL = "DISTJOB_STACK_INTERVAL"
"""How often, in seconds, a function's ranks send their stack. Set when the job has a stall limit."""

OWNER = "DISTJOB_OWNER"
"""Inherited by every process that a node starts, which is how they are found when it stops."""

LAUNCHER_OUTPUT = "DISTJOB_LAUNCHER_OUTPUT"
"""Identifies the pipe that a launcher such as torchrun shares with the ranks it starts."""

INSIDE_RANK = "DISTJOB_INSIDE_RANK"
"""Set by a rank's own Python, for the processes that it starts."""

SECRET_NAMES = "DISTJOB_SECRET_NAMES"
"""The variables that hold secrets, separated by spaces."""
