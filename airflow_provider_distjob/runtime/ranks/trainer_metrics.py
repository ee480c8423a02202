"""Reports the steps and metrics of Hugging Face's Trainer and of Lightning, with no change to the user's script."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any

from airflow_provider_distjob.runtime.protocol.jsonable import to_jsonable
from airflow_provider_distjob.runtime.ranks import api, import_hooks

_REPORT_SECONDS = 5


def install() -> None:
    import_hooks.intercept("transformers.trainer_callback", "CallbackHandler.call_event", _on_trainer_event)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        lightning, connector = _Lightning(), f"{package}.trainer.connectors.logger_connector.logger_connector"
        import_hooks.intercept(connector, "_LoggerConnector.on_batch_end", lightning.on_batch_end)
        import_hooks.intercept(connector, "_LoggerConnector.on_epoch_end", lightning.on_epoch_end)
        import_hooks.intercept(f"{package}.trainer.trainer", "Trainer._teardown", lightning.on_teardown)


def _on_trainer_event(call_event: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    # These hooks lean on a library's insides. If those change, the curves are lost, but never the training.
    with contextlib.suppress(Exception):
        _, event, _, state, *_ = arguments
        if event == "on_step_end":
            api.step_monitor().note_step(state.global_step, by_trainer=True)
        elif event in ("on_substep_end", "on_prediction_step", "on_save"):
            api.step_monitor().note_progress()
        elif event == "on_train_end":
            api.finish_steps()
        elif event == "on_log":
            _report(state.global_step, keywords["logs"])
    return call_event(*arguments, **keywords)


class _Lightning:
    """It reads only what Lightning has computed already, since computing a metric can be a collective call."""

    def __init__(self) -> None:
        self._reported: dict[str, Any] = {}
        self._reported_at = -float("inf")

    def on_batch_end(self, method: Callable[[Any], None], connector: Any) -> None:
        method(connector)
        with contextlib.suppress(Exception):
            trainer = connector.trainer
            if not trainer.training:
                api.step_monitor().note_progress()
                return
            api.step_monitor().note_step(trainer.global_step, by_trainer=True)
            # Reading a value waits for the GPU, so it is not done at every step.
            if connector.should_update_logs or time.monotonic() - self._reported_at > _REPORT_SECONDS:
                self._report_new_values(connector)

    def on_epoch_end(self, method: Callable[[Any], None], connector: Any) -> None:
        method(connector)
        with contextlib.suppress(Exception):
            if not connector.trainer.sanity_checking:
                self._report_new_values(connector)

    def on_teardown(self, method: Callable[[Any], None], trainer: Any) -> None:
        with contextlib.suppress(Exception):
            api.finish_steps()
        method(trainer)

    def _report_new_values(self, connector: Any) -> None:
        values, self._reported_at = dict(connector._callback_metrics), time.monotonic()
        new = {name: value for name, value in values.items() if self._reported.get(name) is not value}
        self._reported = values
        _report(connector.trainer.global_step, new)


def _report(step: int, logged: Mapping[str, Any]) -> None:
    if not api.is_master():
        return
    metrics = {}
    for name in logged:
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # It is not one number.
            metrics[name] = to_jsonable(float(logged[name]), name, spell_nan=True)
    api.send("report", step=step, metrics=metrics, by_trainer=True)
