"""The processes of a data-parallel job. Internal: programs use `fluid.dygraph.parallel`."""
