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
    r"conformance/.*(a_job_fails_if|a_job_deleted|the_backend_enforces|a_burst_from|what_is_printed|any_bytes).*\[azure",
    r"conformance/.*(a_crash_in_the_last|the_hook_finds|a_retry_replaces|run_timeout_sends|as_the_sensor_says).*\[azure",
    r"conformance/.*(any_bytes|code_becomes|run_timeout_sends|stopped_from_outside|runs_once_wherever).*\[ray",
    r"conformance/.*(a_job_deleted|runs_once_wherever|roles_start|git_sync|any_bytes|a_retry_replaces).*\[kubernetes",
    r"conformance/test_resizing.*(2_4_2|racing|ends_before|cannot_start).*\[ray",
    r"conformance/test_resizing.*(2_4_2|ends_before|no_failure).*\[kubernetes",
    r"conformance/.*((a_retried_task|no_failure|sensor_says).*waiting|grows_into.*kubernetes|cannot_be_is.*deferred)",
    r"conformance/.*(a_large_result.*log_ranks|submit_then_sense.*waiting|stopped_from_outside.*waiting)",
    r"live/.*(a_clear|marking_the_task|a_triggerer_restart|a_lost_worker|stopped_in_the_last|has_no_job|button.*ray)",
    r"azureml/.*(the_demo_trains|outlasts_expiring|a_preempted_job|late_logs|starts_anew.*replaced|cannot_be_read.*403)",
    r"azureml/.*(the other way|every time|identities.*(managed|token)|the_wait_is_explained)",
    r"cli/.*(doctor_says.*(ray|kubernetes)|ctrl_c)",
    r"ui/.*links_to_its_backend",
    r"package/.*(wheel|lowest)",
    r"tasks/.*(test_manual.*\[(frameworks|pools)|the_provider_is_registered|a_sensor_can_reschedule)",
    r"local/.*(may_import_airflow|loopback_only.*torchrun|under_a_shell.*trap|launcher_is_killed.*and nodes)",
    r"kubernetes/.*(no_controller_says_so|re_forms.*Volcano|image_is_missing|servers_are_stopped.*MXJob)",
    r"kubernetes/.*(under_a_controller.*TrainJob|a_spark_application|a_failed_mount|never_admits|a_dead_worker)",
    r"ray/.*(a_retry_skips|a_running_pool|no_process_outlives)",
    r"frameworks/test_azureml.*(raises|horovod|deepspeed|tensorflow)",
    r"frameworks/.*(\[local-(mpi|horovod|deepspeed|volcano)_job|kubernetes-(mxnet|volcano|tensorflow)_job)",
    r"frameworks/.*(every_rank_of_open.*kubernetes|one_worker_is|discovery_script|ranks_meet.*TrainingJob|rsync.*kub)",
    r"frameworks/test_resizing.*(requests_reach.*kubernetes|MPIJob|plain_mpi|no_retry)",
    r"frameworks/.*(a_chief_trains.*local|a_jar_runs)",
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
