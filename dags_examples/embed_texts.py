"""Embeds a Parquet table of texts with a model from the Hugging Face Hub, on a pool of actors.

Run it with `airflow dags test embed_texts`, after `pip install transformers pyarrow`. On Kubernetes, give it a
connection, an image that has those and Ray, and URLs such as s3://conn_id@bucket/texts.parquet.
"""

import tempfile
from pathlib import Path

from airflow.sdk import DAG, Param, task

from airflow_provider_distjob.operators import RayActorPoolOperator

FOLDER = Path(tempfile.gettempdir(), "distjob-embed-texts")


class Embedder:
    def __init__(self, model):
        import torch
        from transformers import AutoModel, AutoTokenizer

        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModel.from_pretrained(model).to(self.device).requires_grad_(False)

    def __call__(self, batch):
        tokens = self.tokenizer(list(batch["text"]), padding=True, truncation=True, return_tensors="pt").to(self.device)
        mask = tokens["attention_mask"].unsqueeze(-1)
        mean = (self.model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)
        return {"id": batch["id"], "embedding": mean / mean.norm(dim=1, keepdim=True)}


with DAG(
    "embed_texts",
    params={
        "conn_id": Param(None, type=["null", "string"], description="Where it runs. Empty is this machine."),
        "image": Param(None, type=["null", "string"], description="For Kubernetes: with Ray and transformers."),
        "python": Param(None, type=["null", "string"], description="The interpreter that has them."),
        "items": Param(None, type=["null", "string"], description="A table with id and text. Empty is a sample."),
        "output_path": str(FOLDER / "embedded.parquet"),
    },
    render_template_as_native_obj=True,
    tags=["distjob"],
) as dag:

    @task
    def texts(params):
        if params["items"]:
            return params["items"]
        import pyarrow as pa
        import pyarrow.parquet as pq

        things = ["the printer", "my invoice", "the mobile app", "our last order", "the export"]
        troubles = ["does not work", "arrived late", "shows the wrong total", "is very slow"]
        sample = [f"Ticket {number}: {things[number % 5]} {troubles[number % 4]}." for number in range(2000)]
        FOLDER.mkdir(exist_ok=True)
        pq.write_table(pa.table({"id": range(len(sample)), "text": sample}), FOLDER / "texts.parquet")
        return str(FOLDER / "texts.parquet")

    RayActorPoolOperator(
        task_id="embed",
        conn_id="{{ params.conn_id }}",
        image="{{ params.image }}",
        python="{{ params.python }}",
        num_nodes=2,
        actor=Embedder,  # With GPUs, add gpus=1.
        actor_kwargs={"model": "sentence-transformers/all-MiniLM-L6-v2"},
        items=texts(),
        columns=["id", "text"],
        batch_format="numpy",
        batch_size=32,
        output_path="{{ params.output_path }}",
    )
