import pytest

from tests.support.loop_job import LoopJob
from tests.support.resizing import resize
from tests.support.sites import script
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("sharing_a_gpu")

# The scale starts so high that the first steps overflow, and the model fills several buckets of gradients.
FLOAT16 = """
    import os, pathlib, torch
    from airflow_provider_distjob import runtime

    board, is_endless = pathlib.Path(os.environ["BOARD"]), "ENDLESS" in os.environ
    inputs = torch.randn(256, 64, generator=torch.Generator().manual_seed(0))
    layers = [torch.nn.Linear(64, 3072), torch.nn.ReLU(), torch.nn.Linear(3072, 3072), torch.nn.Linear(3072, 1)]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    scaler = torch.amp.GradScaler(init_scale=2.0**24)
    loop = runtime.ElasticLoop(model, optimizer, global_batch=64, micro_batch=16, scaler=scaler, max_grad_norm=1)
    for batch in loop.batches(inputs, steps=10**6 if is_endless else 60, pin_memory=True, num_workers=1):
        batch = batch.cuda(non_blocking=True)
        with torch.autocast("cuda", torch.float16):
            loss = torch.nn.functional.mse_loss(model(batch), batch[:, :1])
        if loop.step(loss) and loop.steps_done > 60:
            (board / f"trains-on-{runtime.world_size()}").touch()
        if (board / "finish").exists():
            loop.stop()
    own = torch.cat([one.flatten() for one in model.parameters()]).detach()
    torch.distributed.broadcast(first := own.clone(), 0)
    assert torch.equal(own, first)
    runtime.set_result({"loss": loop.loss, "scale": scaler.get_scale()})
"""


def assert_has_learned(result):
    assert (result["loss"] < 0.3, result["scale"] < 2**24) == (True, True), result


@pytest.mark.parametrize("workers", [1, 2])
def test_a_job_of_a_fixed_size_trains_in_float16(site, workers):
    job = LoopJob(site, workers, command=script(FLOAT16), max_workers=None).submit()
    assert_has_learned(site.hook.wait(job.ref))


def test_a_new_node_takes_a_fused_optimizer_and_a_scaler_from_a_peers_gpu(site):
    job = LoopJob(site, 2, {"ENDLESS": "1"}, command=script(FLOAT16)).submit()
    eventually((job.board / "trains-on-2").exists, "two nodes train", timeout=120)
    resize(job.ref, "up", by=1)
    eventually((job.board / "trains-on-3").exists, "three nodes train", timeout=120)
    assert_has_learned(job.finish())


def test_a_peer_that_is_lost_during_the_backward_pass_does_not_hold_up_the_next_round(site):
    """The first buckets are under way, and this rank is busy, so NCCL's watchdog is the first to see the error."""
    source = """
        import os, pathlib, time, torch
        from airflow_provider_distjob import runtime

        board = pathlib.Path(os.environ["BOARD"])
        model = torch.nn.Sequential(torch.nn.Linear(1, 3072), torch.nn.Linear(3072, 3072)).cuda()
        loop = runtime.ElasticLoop(model, torch.optim.SGD(model.parameters(), 1e-4), global_batch=8)
        model[0].weight.register_hook(lambda _: time.sleep(4 if loop.steps_done == 5 else 0))
        for batch in loop.batches(torch.ones(8, 1), steps=8):
            if (runtime.rank(), loop.steps_done) == (1, 5) and not (board / "lost").exists():
                time.sleep(1)
                (board / "lost").touch()
                os.kill(os.getpid(), 9)
            if loop.step(model(batch.cuda()).mean()) and loop.steps_done == 6:
                (board / "went-on").touch()
        runtime.set_result(loop.steps_done)
    """
    job = LoopJob(site, 2, command=script(source)).submit()
    eventually((job.board / "lost").exists, "rank 1 is lost")
    eventually((job.board / "went-on").exists, "rank 0 goes on before the watchdog's minute is over", timeout=50)
    assert site.hook.wait(job.ref) == 8
    assert any("failure detected by watchdog" in log.read_text() for log in site.root.rglob("worker-0*.log"))
