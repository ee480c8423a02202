"""The names of the environment variables that the provider sets in a job."""

JOB_ID = "DISTJOB_JOB_ID"
NONCE = "DISTJOB_NONCE"
CHECKPOINT_DIR = "DISTJOB_CHECKPOINT_DIR"

CHECKPOINT_KEY = "DISTJOB_CHECKPOINT_KEY"
"""Set in a pool. It is the same for every try that resumes the same work, wherever that runs."""

LOG_DIR = "DISTJOB_LOG_DIR"
ROLE = "DISTJOB_ROLE"
INDEX = "DISTJOB_INDEX"

SCRATCH = "DISTJOB_SCRATCH"
"""A folder for the files of a framework's script, and for what a rank must remember across resizes."""

WORKER = "DISTJOB_WORKER"
"""The name of the node that a rank runs on. Set where the rank's output goes to its launcher's log."""

IP = "DISTJOB_IP"
"""The node's address, on a cluster."""

COLLECTOR = "DISTJOB_COLLECTOR"
"""The address and port at which the launcher's node agent receives the output of the ranks."""

ON_RAY = "DISTJOB_ON_RAY"
"""Set when the job runs on an existing Ray cluster."""

RAY_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
"""Ray's own variable, in which ``ray.init()`` finds the job's runtime environment."""

RAY_NODE = "DISTJOB_RAY_NODE"
"""Set on each node of a Ray cluster that was started for this job."""

RAY_DASHBOARD_HOST = "DISTJOB_RAY_DASHBOARD_HOST"
"""Set by users: the address on which the dashboard of such a cluster listens."""

SERVER_LINGER = "DISTJOB_SERVER_LINGER"
"""Set by users: for how many seconds a node that only serves the others stays when they are gone."""

REAL_HOME = "DISTJOB_REAL_HOME"
"""The user's home folder. A Ray cluster that a job starts has a temporary one, and its workers switch back to this."""

STARTED_FILE = "DISTJOB_STARTED_FILE"
"""The node agent creates this file once all nodes are up and it starts its ranks."""

READY_DIR = "DISTJOB_READY_DIR"
"""Each rank of a function job makes a file here once its imports are done."""

MAY_MOVE = "DISTJOB_MAY_MOVE"
WAITING_FILE = "DISTJOB_WAITING_FILE"
"""On Ray, a pool that may move to another place deletes this file once its first actors have room."""

SIZE_FILE = "DISTJOB_SIZE_FILE"
"""Set in a job that can be resized."""

NODES_FILE = "DISTJOB_NODES_FILE"
NODE_ID = "DISTJOB_NODE_ID"
"""With these two, a supervisor tells the agent of an elastic job's node where the nodes are, and which one it is."""

EARLIER_NODES = "DISTJOB_EARLIER_NODES"
"""Counts of the nodes that have had this node's name before, separated by spaces."""

ALIVE_FILE = "DISTJOB_ALIVE_FILE"
"""A file that the node agent makes again whenever it is deleted, to show that it is not frozen."""

AGENT_LINK = "DISTJOB_AGENT_LINK"
"""The port and token with which an ``ElasticLoop`` reaches its agent, and 1 if it joins a job that is training."""

STACK_INTERVAL = "DISTJOB_STACK_INTERVAL"
"""How often, in seconds, a rank sends its stack and its last step. Set when the job has a stall limit."""

EARLIER_RUNS = "DISTJOB_EARLIER_RUNS"
"""The tokens of the MLflow and W&B runs that the job's ranks continue if they resume, separated by spaces."""

NEW_RUNS = "DISTJOB_NEW_RUNS"
"""Set by users: no such run is continued."""

OWNER = "DISTJOB_OWNER"
"""A mark that every process of a node inherits, by which they are all found when the node stops."""

OUTPUT = "DISTJOB_OUTPUT"
"""The path of the pipe to the node agent. Messages go there, so they arrive wherever standard output is redirected."""

OUTPUT_IDENTITY = "DISTJOB_OUTPUT_IDENTITY"
"""The device and inode of that pipe, which a launcher such as torchrun shares with the ranks it starts."""

RANK = "DISTJOB_RANK"
"""The rank, world size and local rank, separated by spaces. Users' code is free to change the standard variables."""

INSIDE_RANK = "DISTJOB_INSIDE_RANK"
"""The id of a rank's own Python process, so that Python processes which it starts do not take themselves for it."""

EXIT_TIMEOUT = "DISTJOB_EXIT_TIMEOUT"
"""Set by users: for how many seconds a rank or an actor that has done its work may hang before it is killed."""
DEFAULT_EXIT_TIMEOUT = 60

MAX_LOG_SIZE = "DISTJOB_MAX_LOG_SIZE"
"""Set by users: how much of a node's log is kept on Ray's head."""
DEFAULT_MAX_LOG_SIZE = "128Mi"

SECRET_NAMES = "DISTJOB_SECRET_NAMES"
"""The variables that hold secrets, separated by spaces."""

CHECKPOINT_STORE = "DISTJOB_CHECKPOINT_STORE"
STAGING_STORE = "DISTJOB_STAGING_STORE"
"""These two are secrets: the settings and keys of an object store, as JSON."""
STORES = (CHECKPOINT_STORE, STAGING_STORE)

DATA_STORES = ("DISTJOB_ITEMS_STORE", "DISTJOB_OUTPUT_STORE")
"""The same for a pool's input and output. Its driver hands them to its actors."""

VERSIONS = "DISTJOB_VERSIONS"
"""The versions of the packages on the job's first node, for an install that must match them."""

SETUP_PROBLEM = "DISTJOB_SETUP_PROBLEM"
"""Set in a Ray worker that runs without the job's requirements. It says why."""

CACHE_DIR = "DISTJOB_CACHE_DIR"
"""Set by users: where a node keeps the environments that it has installed."""
