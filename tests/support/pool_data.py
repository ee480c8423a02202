"""Runs a pool's reading and writing in this process, with no Ray, in chunks that a test chooses."""

import itertools
import pickle

from airflow_provider_distjob.runtime.data import names
from airflow_provider_distjob.runtime.data.assembly import assemble
from airflow_provider_distjob.runtime.pool.actor_data import ActorData, DataPlan
from airflow_provider_distjob.runtime.pool.driver import Pool
from airflow_provider_distjob.runtime.pool.items import Items
from airflow_provider_distjob.runtime.pool.settings import PoolSettings


def items_of(path, output=None, **settings):
    return Items(PoolSettings(path if isinstance(path, list) else str(path), **settings), {}, output)


def rows_of(path, **settings):
    items = items_of(path, **settings)
    rows = items.read(0, items.count) if items.count else []
    return rows if isinstance(rows, list) else rows.to_pylist()


class Try:
    """One try of a task."""

    def __init__(self, source, path, **settings):
        given = PoolSettings(source if isinstance(source, list) else str(source), output_path=str(path), **settings)
        pool = Pool(given, "module", "actor", {})
        self.items, self.output = items, output = pool.items, pool.output
        self.found_other_work = output.begin()
        self._batch_format = given.batch_format
        is_table = output.target.format != names.JSON_LINES
        plan = DataPlan(self._batch_format, items.dataset, items.schema, output.pieces, output.probe, is_table, "")
        self._actor = ActorData(pickle.loads(pickle.dumps(plan)))

    def work(self, function, start, stop):
        actor = self._actor
        rows = actor.read(start, stop)[0] if self.items.dataset else actor.received(self.items.read(start, stop))
        if self._batch_format == "rows":
            results = [actor.take_result(function(row)) for row in rows]
        else:
            results = actor.take_batch(function(actor.present(rows)), stop - start)
        self.output.add(actor.save(start, stop - start, results))

    def assemble(self):
        for part in self.output.parts_to_write():
            assemble(part, self.output.pieces)

    def finish(self, function=lambda row: row, cuts=()):
        for span in self.output.missing():
            ends = [span.start, *sorted({cut for cut in cuts if span.start < cut < span.stop}), span.stop]
            for start, stop in itertools.pairwise(ends):
                self.work(function, start, stop)
        self.assemble()
        self.output.publish()
        self.output.clean_up()
