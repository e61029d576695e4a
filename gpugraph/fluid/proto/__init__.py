"""The protobuf messages of Paddle's files."""

from gpugraph.fluid.proto import framework_pb2

__all__ = ["framework_pb2"]
