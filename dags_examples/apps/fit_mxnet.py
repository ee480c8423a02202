"""Fits y = 3x + 1 through an MXNet parameter server. Each worker has one point, so none could find the line alone."""

import mxnet as mx

from airflow_provider_distjob import runtime

store = mx.kv.create("dist_sync")
line = mx.nd.zeros(2)
store.init("line", line)
store.set_optimizer(mx.optimizer.SGD(learning_rate=0.5))
x = float(store.rank)
for _ in range(60):
    error = line[0].asscalar() * x + line[1].asscalar() - (3 * x + 1)
    store.push("line", mx.nd.array([error * x, error]))
    store.pull("line", out=line)
runtime.set_result(line.asnumpy())
