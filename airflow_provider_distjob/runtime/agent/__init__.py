"""The node agent: one process per node, which starts that node's ranks, labels their output and stops them."""
