"""``ElasticLoop``, the training loop that nodes can join and leave. Its parts import torch when a loop is made."""
