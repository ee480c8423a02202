"""The keys of the XComs that a task writes."""

JOB_REF = "job_ref"
JOB_SUMMARY = "job_summary"
JOB_SUMMARY_COPY = "job_summary_copy"
"""For the Job tab, if a custom XCom backend may keep the summary where the REST API does not read it."""
JOB_PROGRESS = "job_progress"
JOB_CHECKPOINT = "job_checkpoint"
"""From a task that does not wait for its job to the sensor that does, which cannot read that task's record."""
JOB_RESULT = "job_result"
JOB_TRY = "job_try"
JOB_SEEN = "job_seen_"
"""With a job's name after it, this lets the Job tab find every task that has looked at the job."""
RETURN_VALUE = "return_value"
LINKS = {
    "Ray dashboard": "_link_ray",
    "Azure ML Studio": "_link_azureml",
    "TensorBoard": "_link_tensorboard",
    "MLflow": "_link_mlflow",
    "W&B": "_link_wandb",
}
