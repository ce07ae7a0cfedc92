"""The gRPC service over `mqa_kernels`.

A gRPC thread checks and plans each call on the host (`operations`), then waits while the one worker
that owns the device (`worker`) copies its inputs in, runs it and copies its results out.
"""

from mqa_server.config import Config
from mqa_server.server import Server

__all__ = ["Config", "Server"]
