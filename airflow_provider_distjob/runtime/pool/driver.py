"""Runs a pool from its input to its output."""

from __future__ import annotations

import gc
import json
import logging
import os
import sys
from typing import Any

import ray

from airflow_provider_distjob.runtime.data import names, partial_file
from airflow_provider_distjob.runtime.data.assembly import assemble
from airflow_provider_distjob.runtime.data.filesystems import locate
from airflow_provider_distjob.runtime.data.output import Output, Target
from airflow_provider_distjob.runtime.packages import on_demand
from airflow_provider_distjob.runtime.pool.actor_data import DataPlan
from airflow_provider_distjob.runtime.pool.actor_group import ActorGroup
from airflow_provider_distjob.runtime.pool.dispatcher import Dispatcher
from airflow_provider_distjob.runtime.pool.items import Items
from airflow_provider_distjob.runtime.pool.settings import PoolSettings
from airflow_provider_distjob.runtime.pool.work import AssemblyWork, ItemWork
from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.ranks import api


class Pool:
    def __init__(self, settings: PoolSettings, module: str, name: str, keywords: dict[str, Any]) -> None:
        self._settings = settings
        self._actor = (module, name, keywords)
        self._keywords = keywords
        on_demand.provide(settings.packages)
        items_access, output_access = (json.loads(os.environ.pop(one, "{}")) for one in environment.DATA_STORES)
        place = locate(settings.output_path, output_access) if settings.output_path else None
        self.items = items = Items(settings, items_access, place and place[0].shown(place[1]))
        self.output: Output | None = None
        if place:
            target = Target.of(*place, settings.output_format, items.source)
            on_demand.provide([] if target.format == names.JSON_LINES else ["pyarrow"])
            work = [items.fingerprint, keywords, settings.columns, settings.column_types, settings.batch_format]
            self.output = Output(target, items.source, work, collects_errors=settings.on_error == "collect")

    def run(self) -> Any:
        if not (output := self.output):
            return self._process_items().results.in_order()
        if (failed := output.published_failures()) is not None:
            print("An earlier try has written the whole output.")
            api.report(None, done=self.items.count, total=self.items.count, failed=failed, actors=0)
        else:
            if output.begin():
                print("The items or the arguments have changed since an earlier try, so its results are not used.")
            partial_file.take_over(output, self.items.count, self.items.read, self._keywords)
            self._process_items()
            output.publish()
        output.clean_up()
        return {"output_path": output.target.shown, "count": self.items.count}

    def _process_items(self) -> ItemWork:
        output, work = self.output, ItemWork(self.items, self.output, self._settings)
        if work.skipped:
            print(f"{work.skipped:,} results are there from an earlier try, so those items are skipped.")
        if not self.items.count:
            if output:
                for part in output.parts_to_write():
                    assemble(part, output.pieces)
            return work
        ray.init(ignore_reinit_error=True, logging_level=logging.ERROR)
        gc.freeze()  # Keep the garbage collector from walking every imported object again and again.
        actors = ActorGroup(self._settings, *self._actor, DataPlan.of(self._settings, self.items, output).packed())
        try:
            (dispatcher := Dispatcher(actors, work, self._settings)).run()
            work.show_progress(len(actors.ready))
            if self.items.dataset:
                self.items.dataset.check_unchanged()
            if output:
                assembly = AssemblyWork(output.parts_to_write(), self._settings)
                Dispatcher(actors, assembly, self._settings, dispatcher.gpu_seconds).run()
        finally:
            # Ray turns SIGTERM into SystemExit.
            actors.close(is_cancelled=sys.exc_info()[0] is SystemExit)
        return work
