"""The server's settings."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import psutil
import torch

from mqa_kernels import AttentionKernel, Backend, Device, InvalidArgument
from mqa_kernels.checks import check_choice, check_int

log = logging.getLogger(__name__)

MIB = 1 << 20

GPU_DEVICE_FILES = (Path("/dev/kfd"), Path("/dev/nvidiactl"))

ATOM_TOGGLES = ("ATOM_ENABLE_TRITON_UNIFIED_ATTENTION_DECODE", "ATOM_USE_UNIFIED_ATTN")
"""ATOM's switches between the decode kernels. The first, which is for decode alone, wins."""


@dataclass(frozen=True, kw_only=True)
class Config:
    host: str = "127.0.0.1"
    port: int = 50051
    """0 takes any free port, here and for the metrics and the lanes."""
    metrics_port: int = 9464
    device: str = "auto"
    backend: Backend | Literal["auto"] = "auto"
    """For calls that name no back end. "auto" takes the fastest that passes its self-check."""
    decode_kernel: AttentionKernel | None = None
    """The default is what `ATOM_TOGGLES` say, and "unified" if neither is set."""
    graphs: bool = True
    """Whether small calls may run as captured graphs."""
    max_request_bytes: int = 512 * MIB
    max_reply_bytes: int = 512 * MIB
    max_rows: int = 16384
    max_cache_bytes: int | None = None
    """The default is 90% of a GPU's free memory at start, or half of the host's on a CPU."""
    max_caches: int = 1024
    max_scratch_bytes: int = 256 * MIB
    max_queue: int = 64
    max_queue_bytes: int = 1024 * MIB
    max_streams: int = 64
    lane_dir: Path | None = None
    """Where to put the lanes' socket. Without it, the server offers no shared-memory lanes."""
    lane_port: int | None = None
    """For TCP lanes. Without it, the server offers none."""
    lane_bytes: int = 16 * MIB
    tuning_table: Path | None = None
    config_file: Path | None = None
    state_dir: Path | None = None
    """For the crash record. On a GPU, the default is a folder in Triton's cache."""
    hang_seconds: float = 300
    """A call may hold the device this long without a pause, compiling included."""
    drain_seconds: float = 10
    token_file: Path | None = None
    tls_cert_file: Path | None = None
    tls_key_file: Path | None = None
    tls_client_ca_file: Path | None = None
    metrics_cache_names: bool = False
    """Whether the metrics name the caches even on a server that controls access."""

    def __post_init__(self) -> None:
        check_choice("backend", self.backend, ("auto", *get_args(Backend)))
        check_choice("decode_kernel", self.decode_kernel, (None, "unified", "paged_decode"))
        for name in ("port", "metrics_port"):
            check_int(name, getattr(self, name), 0, 65535)
        if self.lane_port is not None:
            check_int("lane_port", self.lane_port, 0, 65535)
        # A protobuf message must be under 2 GiB. So must a tensor on AMD GPUs: for a larger one,
        # Triton compiles another binary, which has had no self-check.
        for name in ("max_request_bytes", "max_reply_bytes", "lane_bytes"):
            check_int(name, getattr(self, name), 4096, 2000 * MIB)
        check_int("max_scratch_bytes", self.max_scratch_bytes, 1, 2000 * MIB)
        for name in ("max_rows", "max_caches", "max_queue", "max_streams"):
            check_int(name, getattr(self, name), 1, 2**20)
        check_int("max_queue_bytes", self.max_queue_bytes, 1, 2**62)
        for name, least in (("hang_seconds", 0.1), ("drain_seconds", 0)):
            if not least <= (seconds := getattr(self, name)) <= 86400:
                raise InvalidArgument(f"{name} is {seconds}; it must be from {least} to 86400")
        check_int("max_cache_bytes", self.max_cache_bytes or 0, 0, 2**62)


def controls_access(config: Config) -> bool:
    return config.token_file is not None or config.tls_client_ca_file is not None


def find_device(name: str) -> Device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name == "gpu" and not gpus:
        raise InvalidArgument(f"device is 'gpu', but {unseen_gpu() or 'torch finds no GPU'}")
    if name == "auto" and (reason := unseen_gpu()):
        log.warning("USING THE CPU, although this node has a GPU: %s", reason)
    if name in ("auto", "gpu"):
        name = gpus[0] if gpus else "cpu"
    check_choice("device", name, ("auto", "gpu", "cpu", *gpus))
    return Device.of(name)


def unseen_gpu() -> str | None:
    """A message for the user if a GPU's device files exist but torch finds no GPU."""
    files = [str(path) for path in GPU_DEVICE_FILES if path.exists()]
    if not files or torch.cuda.device_count():
        return None
    return (
        f"{' and '.join(files)} exists, and torch {torch.__version__} finds no GPU. Check that it "
        "is a CUDA or ROCm build, the driver, the access to /dev/dri and *_VISIBLE_DEVICES"
    )


def triton_version(device: Device) -> str:
    if device.arch == "cpu":
        return ""
    import triton  # Imported here, because a CPU install may not have it.

    return str(triton.__version__)


def default_state_dir(device: Device) -> Path | None:
    """Triton's cache is the one folder that a GPU server is sure to be able to write."""
    if device.arch == "cpu":
        return None
    import triton

    return Path(triton.knobs.cache.dir, "mqa-server")


def default_cache_bytes(device: Device) -> int:
    if device.arch == "cpu":
        return psutil.virtual_memory().available // 2
    return torch.cuda.mem_get_info(device.torch_device)[0] * 9 // 10


def memory_in_use(device: Device) -> int:
    if device.arch == "cpu":
        return psutil.Process().memory_info().rss
    return torch.cuda.memory_reserved(device.torch_device)


def total_memory(device: Device) -> int:
    if device.arch == "cpu":
        return psutil.virtual_memory().total
    return int(torch.cuda.get_device_properties(device.torch_device).total_memory)


def default_decode_kernel() -> AttentionKernel:
    for name in ATOM_TOGGLES:
        if value := os.environ.get(name):
            if value not in ("0", "1"):
                raise InvalidArgument(f"{name} is {value!r}; it must be 1 (unified) or 0 (paged)")
            return "unified" if value == "1" else "paged_decode"
    return "unified"
