"""Adds up the numbers from 0 to 1000. The pods of a task send their parts to the first of them."""

import os
import socket
import time

from airflow_provider_distjob import runtime

index, count = int(os.environ["VC_TASK_INDEX"]), int(os.environ["VC_TASK_0_NUM"])
first = (os.environ["VC_TASK_0_HOSTS"].split(",")[0], int(os.environ["VC_TASK_0_PORTS"].split(",")[0]))
total = sum(range(index, 1001, count))

if index == 0:
    with socket.create_server(first) as server:
        for _ in range(count - 1):
            total += int(server.accept()[0].makefile().readline())
    runtime.set_result(total)
else:
    while True:
        try:
            with socket.create_connection(first) as connection:
                connection.sendall(b"%d\n" % total)
            break
        except OSError:
            time.sleep(0.2)
