"""What calls return. Tensors are NumPy arrays, unless `tensors="torch"` or `out` says otherwise."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal, TypeAlias

from mqa_client.wire.tensors import Array

Backend: TypeAlias = Literal["triton", "gluon", "gluon_hopper", "torch"]
Schedule: TypeAlias = Literal["legacy", "balanced"]
AttentionKernel: TypeAlias = Literal["unified", "paged_decode"]
IndexFormat: TypeAlias = Literal["fp8_e4m3fn", "fp8_e4m3fnuz", "mxfp4"]
IndexLayout: TypeAlias = Literal["plain", "shuffled"]
KVLayout: TypeAlias = Literal["plain", "shuffled", "shuffled_keys"]
KeyScales: TypeAlias = Literal["pow2", "exact"]
LatentFormat: TypeAlias = Literal[
    "bfloat16", "fp8_e4m3fn", "fp8_e4m3fnuz", "fp8_656", "bfloat16_512", "fp8_584", "fp8_584_fnuz"
]


@dataclass(frozen=True, kw_only=True)
class Timings:
    """Seconds that the server spent on each stage of a call."""

    validate: float
    queue: float
    copy_in: float
    kernel: float
    copy_out: float


@dataclass(frozen=True, kw_only=True)
class KernelResult:
    backend: Backend
    schedule: Schedule
    split_kv: int
    """The value used. Under the balanced schedule, the most splits that any row has.

    Logits with no chosen or tuned split run balanced, but report "legacy" and AITER's formula.
    """
    timings: Timings


@dataclass(frozen=True, kw_only=True)
class LogitsResult(KernelResult):
    logits: Array
    """float32 `[rows, width]`, with -inf outside each row's range."""


@dataclass(frozen=True, kw_only=True)
class SelectResult(KernelResult):
    indices: Array
    """int32 `[rows, k]`: positions in the sequence, ascending, then -1."""
    scores: Array | None = None
    slots: Array | None = None
    nan_count: int
    """How many logits were NaN. None of them was selected."""


@dataclass(frozen=True, kw_only=True)
class AttendResult(KernelResult):
    output: Array
    """`[rows, heads, head_dim]` of the queries' dtype, or bfloat16 for FP8 queries."""
    lse: Array | None = None
    kernel: AttentionKernel


@dataclass(frozen=True, kw_only=True)
class LatentResult(KernelResult):
    output: Array
    """`[rows, heads, 512]` of the queries' dtype, or bfloat16 for FP8 queries."""
    lse: Array | None = None


@dataclass(frozen=True, kw_only=True)
class SelectAttendResult(LatentResult):
    """Of `select_attend` and `v4_attend`. What it says ran is the attention."""

    indices: Array | None = None
    """As in `SelectResult`, on request."""
    nan_count: int


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_request_bytes: int
    max_reply_bytes: int
    max_rows: int
    max_cache_bytes: int
    max_caches: int
    max_scratch_bytes: int
    max_queue: int
    max_split_kv: int
    max_k: int
    max_context: int
    max_streams: int
    lane_bytes: int
    max_queue_bytes: int


@dataclass(frozen=True, kw_only=True)
class Exclusion:
    """A back end that does not serve some calls, because it failed its self-check for them."""

    backend: Backend
    variant: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class ServerInfo:
    version: str
    device: str
    device_name: str
    arch: str
    compute_units: int
    native_fp8: str | None
    backends: tuple[str, ...]
    decode_kernel: AttentionKernel
    limits: Limits
    cache_bytes: int
    forced_backend: Backend | None = None
    exclusions: tuple[Exclusion, ...] = ()
    graph_replay: Literal["on", "off", "failed"] | None = None
    """It is "failed" once a replay has been wrong in a check. Graphs are then no longer used."""
    graph_replay_failure: str = ""
    triton_version: str = ""


class CacheSpec:
    """The base of each family's spec: a dataclass with the fields of its message."""

    kind: ClassVar[str]
    """The family: "index", "kv", "latent" or "compressor"."""
    _descale_names: ClassVar[tuple[str, ...]] = ()
    _holds_state: ClassVar[bool] = False
    layout: str
    head_dim: int
    block_size: int


@dataclass(frozen=True, kw_only=True)
class IndexCacheSpec(CacheSpec):
    kind = "index"

    format: IndexFormat
    layout: IndexLayout
    head_dim: int
    block_size: int
    key_scales: KeyScales


@dataclass(frozen=True, kw_only=True)
class KVCacheSpec(CacheSpec):
    kind = "kv"
    _descale_names = ("k_descale", "v_descale")

    dtype: str
    layout: KVLayout
    kv_heads: int
    head_dim: int
    block_size: int
    token_scales: bool


@dataclass(frozen=True, kw_only=True)
class LatentCacheSpec(CacheSpec):
    kind = "latent"
    _descale_names = ("kv_descale",)
    layout = "plain"

    format: LatentFormat
    block_size: int

    @property
    def head_dim(self) -> int:  # type: ignore[override]
        """The values in a key, and in each head of a query."""
        return 512 if self.format in ("bfloat16_512", "fp8_584", "fp8_584_fnuz") else 576

    @property
    def dtype(self) -> str:
        """Of the values, or of most of them."""
        fp8 = "fp8_e4m3fnuz" if self.format.endswith("fnuz") else "fp8_e4m3fn"
        return fp8 if self.format.startswith("fp8") else "bfloat16"


@dataclass(frozen=True, kw_only=True)
class CompressorCacheSpec(CacheSpec):
    """A block is one sequence's state."""

    kind = "compressor"
    _holds_state = True
    layout, block_size, dtype = "plain", 1, "float32"

    ratio: int
    head_dim: int
    speculative_tokens: int


@dataclass(frozen=True, kw_only=True)
class CacheInfo:
    name: str
    epoch: int
    spec: CacheSpec
    layers: int
    num_blocks: int
    block_bytes: int
    block_format_version: int
    """Store this and `spec` beside raw exported bytes, and pass both to `import_blocks`."""
    blocks_per_transfer: int
    descales: dict[str, tuple[float, ...]] = field(default_factory=dict, hash=False)
    """Those that it was created with, by their arguments' names, with a value for each layer."""
    idle_seconds: float | None = None
    last_used: float | None = field(default=None, compare=False)
    """A Unix time, as it was when this description was fetched."""


@dataclass(frozen=True, kw_only=True)
class CallShape:
    """What a kernel is compiled for, beside its cache. Give dtypes, or their names."""

    heads: int
    q_dtype: object = "bfloat16"
    """ "uint8" stands for FP4."""
    tokens_dtype: object = "bfloat16"
    weights_dtype: object = None
    """Index caches only. The default is float32."""
    q_scales: bool = False
    sinks: bool = False
    softcap: bool = False
    alibi: bool = False
    backend: Backend | None = None
    """The one that calls will name, if any."""
