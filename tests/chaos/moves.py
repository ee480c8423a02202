"""Cases whose task has two places: a namespace of its own on the cluster, and then another site."""

from tests.support.cluster import KubernetesSite, evict
from tests.support.places import entry, taken_away

FAILOVER_SECONDS = 25


class TwoSites:
    """Stands for both where a case asks its site. The task's own arguments are those for the second."""

    def __init__(self, first, second):
        self.first, self.second = first, second
        self.conn_id, self.connection = second.conn_id, second.connection
        self.checkpoint_root = second.checkpoint_root
        self.board, self.board_in_pods = first.shared_folder()

    def shared_folder(self):
        return self.board, str(self.board)

    def described(self, **options):
        return self.second.described(**options)

    def live_jobs(self):
        # The second is asked first, so that a job which moves between the two answers is not counted twice.
        return self.second.live_jobs() | self.first.live_jobs()


def _two_places(case, first, **differences):
    case.leftovers.callback(first.clear_away)
    case.site = TwoSites(first, case.fixture(f"{case.fault.next_place}_site"))
    case.airflow.add_connection(first.conn_id, first.connection)
    on_cluster = entry(first, envs={"BOARD": case.site.board_in_pods}, datas={"shared": "/mnt/shared"}, **differences)
    second = {"conn_id": case.site.conn_id, "failover_after": 600}
    case.conf.update(conn_id=[on_cluster, second], failover_after=FAILOVER_SECONDS)


def prepare_no_room(case, die_at=None):
    _two_places(case, KubernetesSite(case.site.cluster), node_selectors={"pool": "none"}, failover_after=5)
    case.conf["die_at"] = die_at


def prepare_eviction(case):
    store, first = case.fixture("s3"), KubernetesSite(case.site.cluster)
    case.airflow.add_connection(store.conn_id, store.connection)
    case.leftovers.enter_context(first.reaching_loopback())
    _two_places(case, first)
    case.conf.update(checkpoint_root=store.url, saves=True)


def evict_for_good(case):
    case.leftovers.enter_context(taken_away(case.site.first))
    evict(case.site.first, case.jobs()[-1])


def violations(case):
    ref, places = case.task.xcom("job_ref"), (case.task.xcom("job_summary") or {}).get("places", [])
    if case.fault.finishes and (ref["conn_id"], places[-1]["conn_id"]) != (case.site.conn_id,) * 2:
        yield f"the job has not ended at the second place: {places}"
    for rank in "01":
        own = [one for one in case.ledger() if one.rank == rank]
        saved, resumed = ([one.number for one in own if one.event == event] for event in ("saved", "resumed"))
        if case.fault.jobs > 1 and not (saved and saved == resumed):
            yield f"rank {rank} has saved step {saved}, and resumed from {resumed}"
