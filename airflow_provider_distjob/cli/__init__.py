"""``airflow distjob``. Every Airflow command imports this file, so it only declares the arguments."""

from airflow.cli.cli_config import ARG_OUTPUT, ARG_VERBOSE, ActionCommand, Arg, GroupCommand, lazy_load_command

__all__ = ["commands"]

_CONN_ID = Arg(("-c", "--conn-id"), help="The connection. Default [distjob] default_conn_id, else this machine")
_JOB = Arg(("job",), help="The job's name, in full or as it was asked for")
_CODE = Arg(("--code",), help="A folder to ship, which becomes the job's working directory")
_PARAMS = Arg(("--params",), help="A JSON object, for templates such as {{ params.nodes }}")
_FILE_HELP = "A YAML or JSON job file"


def _switch(*flags: str, summary: str) -> Arg:
    return Arg(flags, help=summary, action="store_true")


def _command(name: str, target: str, summary: str, *args: Arg) -> ActionCommand:
    return ActionCommand(
        name=name, help=summary, func=lazy_load_command(f"{__name__}.{target}"), args=(_CONN_ID, ARG_VERBOSE, *args)
    )


def commands() -> list[GroupCommand]:
    """The commands to register, which Airflow finds through the provider's info."""
    subcommands = [
        _command(
            "render",
            "submit.render",
            "Show what would be submitted, with no network and secrets masked",
            Arg(("job_file",), help=_FILE_HELP, nargs="?"),
            Arg(("--task",), help="Instead of a file, a task of a DAG", nargs=2, metavar=("DAG_ID", "TASK_ID")),
            *(_CODE, _PARAMS, ARG_OUTPUT),
        ),
        _command(
            "run",
            "submit.run",
            "Run a job file, and show its log. Ctrl-C stops the job",
            Arg(("job_file",), help=_FILE_HELP),
            _switch("-d", "--detach", summary="Only submit it"),
            *(_CODE, _PARAMS, ARG_OUTPUT),
        ),
        _command(
            "list", "jobs.list_jobs", "List live jobs", _switch("-a", "--all", summary="And ended ones"), ARG_OUTPUT
        ),
        _command(
            "logs", "jobs.logs", "Show a job's log", _JOB, _switch("-f", "--follow", summary="Until the job ends")
        ),
        _command(
            "scale",
            "jobs.scale",
            "Resize an elastic job",
            Arg(("--workers",), help="The new number of workers, or auto"),
            Arg(("--by",), help="Instead, how many to add; or to remove, if negative"),
            Arg(("--timeout",), help="The seconds that the change may take", default="600"),
            *(_JOB, ARG_OUTPUT),
        ),
        _command("cancel", "jobs.cancel", "Stop a job, and wait until it has ended", _JOB, ARG_OUTPUT),
        _command("doctor", "doctor.doctor", "Check a connection, and say what to mend", ARG_OUTPUT),
        _command(
            "gc",
            "jobs.gc",
            "List this Airflow's live jobs whose task no longer waits for them",
            _switch("--delete", summary="Stop them and clean them up"),
            ARG_OUTPUT,
        ),
    ]
    return [GroupCommand(name="distjob", help="Distributed jobs", subcommands=subcommands)]
