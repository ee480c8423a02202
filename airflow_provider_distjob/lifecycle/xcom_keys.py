"""The keys of the XComs that a task writes."""

JOB_REF = "job_ref"
JOB_SUMMARY = "job_summary"
JOB_PROGRESS = "job_progress"
JOB_RESULT = "job_result"
JOB_TRY = "job_try"
RETURN_VALUE = "return_value"
LINKS = {"Ray dashboard": "_link_ray", "Azure ML Studio": "_link_azureml", "TensorBoard": "_link_tensorboard"}
