"""Builds the containers that run before or beside a job's own: the fetch of its code, and TensorBoard."""

from typing import Any

from airflow_provider_distjob.backends.kubernetes import names
from airflow_provider_distjob.spec.fields import without_empty
from airflow_provider_distjob.spec.options import TrainingOptions

SYNC_IMAGES = {"git": "registry.k8s.io/git-sync/git-sync:v4.7.1", "rsync": "alpine:3.23"}
TENSORBOARD_IMAGE = "tensorflow/tensorflow:2.20.0"  # Later releases of TensorFlow no longer bring TensorBoard.
TENSORBOARD_PORT = 6006
# Every pod of a role has the same containers, so the sidecar idles in all but the first. If it exited, its pod would
# not be ready.
_SERVE = f"""trap 'exit 0' TERM
[ "${{DISTJOB_INDEX:-0}}" != 0 ] || tensorboard --logdir "$DISTJOB_LOG_DIR" --bind_all --port {TENSORBOARD_PORT} &
while sleep 3600; do :; done &
wait"""


def sync(options: TrainingOptions, main: dict[str, Any], folder: str) -> dict[str, Any]:
    resources = {
        side: {name: amount for name, amount in amounts.items() if name in ("cpu", "memory")}
        for side, amounts in main.get("resources", {}).items()
    }
    arguments = [str(options.sync_mode), str(options.sync_source), folder]
    return _like(
        main,
        name="sync",
        image=options.sync_image or SYNC_IMAGES[str(options.sync_mode)],
        command=["/bin/sh", f"{names.FILES}/sync.sh", *map(names.escaped, arguments)],
        env=main["env"],
        resources=without_empty(resources),
    )


def tensorboard(options: TrainingOptions, main: dict[str, Any]) -> dict[str, Any]:
    """TensorBoard is a sidecar, so that it reads the master's logs with no shared volume and ends with the job."""
    # A quota on CPU or memory admits only containers that state their requests and limits.
    sized = {"requests": {"cpu": "50m", "memory": "512Mi"}, "limits": {"cpu": "1", "memory": "4Gi"}}
    return _like(
        main,
        name="tensorboard",
        image=options.tensorboard_image or TENSORBOARD_IMAGE,
        command=["/bin/sh", "-c", _SERVE],
        env=[
            *(one for one in main["env"] if one["name"] in ("DISTJOB_INDEX", "DISTJOB_LOG_DIR", "HOME", "USER")),
            {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"},
        ],
        resources=main.get("resources") and sized,
        restartPolicy="Always",
    )


def _like(main: dict[str, Any], **own: Any) -> dict[str, Any]:
    return without_empty({"volumeMounts": main["volumeMounts"], "securityContext": main.get("securityContext"), **own})
