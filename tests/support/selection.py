"""What `make test` leaves to `make test-all`, so that CI ends within half an hour on two cores."""

import re

# Slow tests whose mechanism a test that stays also goes through.
_SLOW = (
    r"conformance/.*(blame_goes_to.*a thread|a_rank_that_is_killed|under_torchrun|world_of_four.*python)",
    r"conformance/.*(one_rank_that_reports|execution_timeout_leaves.*waiting|a_sensor_that_times_out.*waiting)",
    r"conformance/.*(roles_start|servers_stop|a_job_fails_if|a_job_deleted|what_is_printed|a_burst_from).*\[ray",
    r"conformance/.*(a_crash_in_the_last|the_backend_enforces|a_log_resumes|the_hook_finds|a_retry_replaces).*\[ray",
    r"conformance/.*(a_job_fails_if|a_burst_from|a_crash_in_the_last|the_backend_enforces).*\[kubernetes",
    r"tasks/.*(a_collective_through.*tasks|the_example_resumes|running_a_finished_task|interrupting.*sigterm)",
    r"tasks/test_manual.py::test_python\[ray",
    r"live/.*(wakes_from_a_stall|sensors_beside|triggerer_restart.*killed|lost_worker.*evicted|a_clear.*waiting)",
    r"kubernetes/.*(an_outage_is_waited_out\[(429|410)|a_rotated_log.*False|a_node_that_disappears|exec_plugin)",
    r"kubernetes/.*(the_demo_trains|an_empty_connection|restart_of_the_api|time_in_the_queue|a_higher_priority)",
    r"kubernetes/.*(nothing_is_restarted.*PyTorchJob|a_lost_reply.*secrets|between_two_creates.*2)",
    r"ray/.*(lost_with_the_head|does_not_fit|never_be_placed|it_waits_for_a_node|a_constructor|the_example)",
    r"frameworks/.*(\[ray-|local-spark_job|tensorboard.*local|raises_under.*local|a_late_worker)",
)


def is_left_out(item):
    folder, given = item.path.parent.name, getattr(getattr(item, "callspec", None), "params", {})
    is_shared, on_a_cluster = folder in ("conformance", "live", "cli"), given.get("site", "local") != "local"
    if any(re.search(pattern, item.nodeid) for pattern in _SLOW):
        return True
    if given.get("deferrable") is False and (on_a_cluster or not is_shared):
        return True
    if once_on := item.get_closest_marker("once_on"):
        return given["site"] not in once_on.args
    return is_shared and on_a_cluster and not item.get_closest_marker("everywhere")
