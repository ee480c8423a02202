"""Fine-tunes a model from the Hugging Face Hub on 2 nodes of 2 processes, with a script that knows nothing of Airflow.

Run it with `airflow dags test finetune_transformers`, after `pip install transformers accelerate`. On a cluster, the
job also needs an image with those, and a `checkpoint_root`.
"""

from datetime import timedelta

from airflow.sdk import DAG, Param

from airflow_provider_distjob.operators import DistributedTrainingOperator

with DAG(
    "finetune_transformers",
    params={
        "conn_id": Param(None, type=["null", "string"], description="Where it runs. Empty is this machine."),
        "image": Param(None, type=["null", "string"], description="For a cluster: with transformers and accelerate."),
        "python": Param(None, type=["null", "string"], description="The interpreter that has them."),
    },
    render_template_as_native_obj=True,
    tags=["distjob"],
) as dag:
    DistributedTrainingOperator(
        task_id="finetune",
        conn_id="{{ params.conn_id }}",
        image="{{ params.image }}",
        python="{{ params.python }}",
        code="trainers",
        # With GPUs, set gpu_count in place of processes_per_node, and remove --use_cpu.
        command='python train_transformers.py --output_dir "$DISTJOB_CHECKPOINT_DIR" --use_cpu'
        " --per_device_train_batch_size 4 --max_steps 12 --logging_steps 4 --save_steps 4 --save_total_limit 2",
        num_nodes=2,
        processes_per_node=2,
        # The output folder is the same in every try, so a retry resumes from the last checkpoint.
        retries=2,
        retry_delay=timedelta(seconds=5),
    )
