"""Programs that several tests run as jobs."""

# Its result is the world size and the sum of the ranks. With "raise N" or "kill N" as its last arguments, rank N fails.
ADD_UP_RANKS = """
import os, signal, sys
import torch, torch.distributed as dist
from airflow_provider_distjob import runtime

dist.init_process_group("gloo")
total = torch.tensor(runtime.rank())
dist.all_reduce(total)
print("I am", runtime.rank())
dist.barrier()
if sys.argv[-2:] == ["raise", str(runtime.rank())]:
    raise ValueError("bad batch")
if sys.argv[-2:] == ["kill", str(runtime.rank())]:
    os.kill(os.getpid(), signal.SIGKILL)
dist.all_reduce(torch.ones(1))
runtime.set_result([dist.get_world_size(), total])
"""
