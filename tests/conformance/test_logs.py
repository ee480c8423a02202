import pytest

from airflow_provider_distjob.exceptions import JobFailedError
from tests.support.sites import script

pytestmark = pytest.mark.ci_sites("local")


def test_a_burst_from_every_rank_arrives_once_and_in_order(site, run, deferrable):
    source = "import os\nfor number in range(1000): print(os.environ['RANK'], number)"
    site.task(command=script(source), num_nodes=2, processes_per_node=2, deferrable=deferrable)
    outcome = run()
    for rank in range(4):
        assert outcome.printed(f"rank {rank}") == [f"{rank} {number}" for number in range(1000)]


def test_what_is_printed_just_before_the_end_is_not_lost(site, run):
    site.task(command="seq 1 20000; echo FATAL; exit 1")
    outcome = run()
    assert "20000\n  FATAL" in outcome.failure(JobFailedError)
    assert len(outcome.printed("rank 0")) == 20001


def test_any_bytes_are_shown(site, run):
    source = r"""
        import os
        os.write(1, b"bad \xff\xfe bytes\n")
        os.write(2, b"\x1b[31mred\x1b[0m on stderr, \x00NUL, 100%s\r\n")
        os.write(1, b"::distjob:1:0123456789ab:result:aa:0:1:{}:a3a6bf43\n")
        data = ("x" + "漢" * 100_000).encode()
        for start in range(0, len(data), 16384):
            os.write(1, data[start : start + 16384])
        os.write(1, b"\nno newline")
    """
    site.task(command=script(source))
    outcome = run()
    lines = outcome.printed("rank 0")
    assert outcome.value() is None
    assert "red on stderr, NUL, 100%s" in lines
    lines.remove("red on stderr, NUL, 100%s")
    assert lines[:2] == ["bad \ufffd\ufffd bytes", "::distjob:1:0123456789ab:result:aa:0:1:{}:a3a6bf43"]
    assert "".join(lines[2:-1]) == "x" + "漢" * 100_000
    assert lines[-1] == "no newline"


def test_a_progress_bar_is_thinned_and_its_last_state_kept(site, run):
    source = r"""
        for done in range(1, 5001):
            print(f"\r{done}/5000", end="", flush=True)
        print("\nafter")
    """
    site.task(command=script(source))
    lines = run().printed("rank 0")
    assert len(lines) <= 5
    assert lines[-2:] == ["5000/5000", "after"]


@pytest.mark.extended
def test_log_ranks_narrows_the_log_but_not_the_failure(site, run):
    command = 'echo "said by $RANK"; if [ "$RANK" = 1 ]; then sleep 5; echo "disk is on fire"; exit 7; fi; sleep 600'
    site.task("narrowed", command=command, num_nodes=2, log_ranks=[0])
    site.task("silent", command=command, num_nodes=2, log_ranks=[])
    outcome = run()
    assert outcome.printed("rank 0") == ["said by 0"]
    assert outcome.printed("rank 1") == []
    assert len(outcome.errors) == 2
    for error in outcome.errors:
        assert isinstance(error, JobFailedError)
        assert "rank 1 (worker-1" in str(error)
        assert "exit code 7" in str(error)
        assert "  said by 1\n  disk is on fire" in str(error)
