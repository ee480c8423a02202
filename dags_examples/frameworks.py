"""One DAG for each framework. Each fits y = 3x + 1 or sums numbers, on data that is split between its nodes.

Trigger one with `python` set to an interpreter that has its framework; add `conn_id` and `image` for a cluster:

    airflow dags test tensorflow_job -c '{"python": "/opt/tf/bin/python"}'
"""

from airflow.sdk import DAG, Param, task

from airflow_provider_distjob import runtime
from airflow_provider_distjob.builders import (
    DeepSpeedJobBuilder,
    ETJobBuilder,
    HorovodJobBuilder,
    MXJob,
    Replica,
    SparkJobBuilder,
    VolcanoJobBuilder,
)
from airflow_provider_distjob.operators import DistributedTrainingOperator

WHERE = {
    "conn_id": "{{ params.conn_id }}",
    "image": "{{ params.image }}",
    "python": "{{ params.python }}",
}


def example(dag_id):
    params = {
        "conn_id": Param(None, type=["null", "string"], description="A cluster's connection; else this machine"),
        "image": Param(None, type=["null", "string"], description="An image that has the framework"),
        "python": Param("python3", type="string", description="An interpreter that has the framework"),
    }
    # Native rendering keeps a parameter that is not set as None.
    return DAG(dag_id, params=params, render_template_as_native_obj=True, tags=["distjob"])


with example("tensorflow_job") as tensorflow_job:

    @task.distributed_job(framework="tensorflow", num_nodes=2, **WHERE)
    def fit():
        import tensorflow as tf

        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        with strategy.scope():
            line = tf.Variable([0.0, 0.0], aggregation=tf.VariableAggregation.MEAN)
        # One point each: no worker could find the line alone.
        x = float(runtime.rank())

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = (line[0] * x + line[1] - (3 * x + 1)) ** 2
            line.assign_sub(0.5 * tape.gradient(loss, line))

        for _ in range(60):
            strategy.run(step)
        return line.numpy()

    fit()

with example("mpi_job") as mpi_job:

    @task.distributed_job(framework="mpi", num_nodes=2, **WHERE)
    def add_up():
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        return world.allreduce(sum(range(world.rank, 1001, world.size)))

    add_up()

with example("horovod_job") as horovod_job:
    job = HorovodJobBuilder().worker_count(2).command("horovodrun -np $workers python fit_horovod.py")
    DistributedTrainingOperator(task_id="fit", job=job, code="apps", **WHERE)

with example("elastic_horovod_job") as elastic_horovod_job:
    # It needs a Horovod that was built with Gloo.
    job = ETJobBuilder().worker_count(2).min_workers(2).max_workers(4).command(["python", "fit_horovod.py"])
    DistributedTrainingOperator(task_id="fit", job=job, code="apps", **WHERE)

with example("deepspeed_job") as deepspeed_job:
    job = DeepSpeedJobBuilder().worker_count(2).command(["deepspeed", "fit_deepspeed.py"])
    DistributedTrainingOperator(task_id="fit", job=job, code="apps", **WHERE)

with example("mxnet_job") as mxnet_job:
    job = MXJob(
        scheduler=Replica(),
        server=Replica(),
        worker=Replica(replicas=2, container={"command": ["python", "fit_mxnet.py"]}),
    )
    DistributedTrainingOperator(task_id="fit", job=job, code="apps", **WHERE)

with example("spark_job") as spark_job:
    job = SparkJobBuilder().jar("add_up_spark.py").arguments([1000]).executor_replicas(2).cpu("250m").memory("512Mi")
    DistributedTrainingOperator(task_id="add_up", job=job, code="apps", **WHERE)

with example("volcano_job") as volcano_job:
    # Without kubernetes_kind it is a Volcano Job, which needs Volcano.
    job = VolcanoJobBuilder().task_replicas(3).command(["python", "add_up_gang.py"]).kubernetes_kind("Job")
    DistributedTrainingOperator(task_id="add_up", job=job, code="apps", **WHERE)
