from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Dtype(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DTYPE_UNSPECIFIED: _ClassVar[Dtype]
    DTYPE_FLOAT32: _ClassVar[Dtype]
    DTYPE_FLOAT16: _ClassVar[Dtype]
    DTYPE_BFLOAT16: _ClassVar[Dtype]
    DTYPE_FP8_E4M3FN: _ClassVar[Dtype]
    DTYPE_FP8_E4M3FNUZ: _ClassVar[Dtype]
    DTYPE_INT8: _ClassVar[Dtype]
    DTYPE_INT16: _ClassVar[Dtype]
    DTYPE_INT32: _ClassVar[Dtype]
    DTYPE_INT64: _ClassVar[Dtype]
    DTYPE_UINT8: _ClassVar[Dtype]
    DTYPE_UINT16: _ClassVar[Dtype]
    DTYPE_UINT32: _ClassVar[Dtype]
    DTYPE_UINT64: _ClassVar[Dtype]

class Backend(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    BACKEND_UNSPECIFIED: _ClassVar[Backend]
    BACKEND_TRITON: _ClassVar[Backend]
    BACKEND_TORCH: _ClassVar[Backend]
    BACKEND_GLUON: _ClassVar[Backend]
    BACKEND_GLUON_HOPPER: _ClassVar[Backend]

class AttentionKernel(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ATTENTION_KERNEL_UNSPECIFIED: _ClassVar[AttentionKernel]
    ATTENTION_KERNEL_UNIFIED: _ClassVar[AttentionKernel]
    ATTENTION_KERNEL_PAGED_DECODE: _ClassVar[AttentionKernel]

class GraphReplay(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    GRAPH_REPLAY_UNSPECIFIED: _ClassVar[GraphReplay]
    GRAPH_REPLAY_ON: _ClassVar[GraphReplay]
    GRAPH_REPLAY_OFF: _ClassVar[GraphReplay]
    GRAPH_REPLAY_FAILED: _ClassVar[GraphReplay]

class IndexFormat(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    INDEX_FORMAT_UNSPECIFIED: _ClassVar[IndexFormat]
    INDEX_FORMAT_FP8_E4M3FN: _ClassVar[IndexFormat]
    INDEX_FORMAT_FP8_E4M3FNUZ: _ClassVar[IndexFormat]
    INDEX_FORMAT_MXFP4: _ClassVar[IndexFormat]

class Layout(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LAYOUT_UNSPECIFIED: _ClassVar[Layout]
    LAYOUT_PLAIN: _ClassVar[Layout]
    LAYOUT_SHUFFLED: _ClassVar[Layout]
    LAYOUT_SHUFFLED_KEYS: _ClassVar[Layout]

class KeyScales(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    KEY_SCALES_UNSPECIFIED: _ClassVar[KeyScales]
    KEY_SCALES_POW2: _ClassVar[KeyScales]
    KEY_SCALES_EXACT: _ClassVar[KeyScales]

class LatentFormat(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LATENT_FORMAT_UNSPECIFIED: _ClassVar[LatentFormat]
    LATENT_FORMAT_BFLOAT16: _ClassVar[LatentFormat]
    LATENT_FORMAT_FP8_E4M3FN: _ClassVar[LatentFormat]
    LATENT_FORMAT_FP8_E4M3FNUZ: _ClassVar[LatentFormat]
    LATENT_FORMAT_FP8_656: _ClassVar[LatentFormat]
    LATENT_FORMAT_BFLOAT16_512: _ClassVar[LatentFormat]
    LATENT_FORMAT_FP8_584: _ClassVar[LatentFormat]
    LATENT_FORMAT_FP8_584_FNUZ: _ClassVar[LatentFormat]

class Schedule(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SCHEDULE_UNSPECIFIED: _ClassVar[Schedule]
    SCHEDULE_LEGACY: _ClassVar[Schedule]
    SCHEDULE_BALANCED: _ClassVar[Schedule]
DTYPE_UNSPECIFIED: Dtype
DTYPE_FLOAT32: Dtype
DTYPE_FLOAT16: Dtype
DTYPE_BFLOAT16: Dtype
DTYPE_FP8_E4M3FN: Dtype
DTYPE_FP8_E4M3FNUZ: Dtype
DTYPE_INT8: Dtype
DTYPE_INT16: Dtype
DTYPE_INT32: Dtype
DTYPE_INT64: Dtype
DTYPE_UINT8: Dtype
DTYPE_UINT16: Dtype
DTYPE_UINT32: Dtype
DTYPE_UINT64: Dtype
BACKEND_UNSPECIFIED: Backend
BACKEND_TRITON: Backend
BACKEND_TORCH: Backend
BACKEND_GLUON: Backend
BACKEND_GLUON_HOPPER: Backend
ATTENTION_KERNEL_UNSPECIFIED: AttentionKernel
ATTENTION_KERNEL_UNIFIED: AttentionKernel
ATTENTION_KERNEL_PAGED_DECODE: AttentionKernel
GRAPH_REPLAY_UNSPECIFIED: GraphReplay
GRAPH_REPLAY_ON: GraphReplay
GRAPH_REPLAY_OFF: GraphReplay
GRAPH_REPLAY_FAILED: GraphReplay
INDEX_FORMAT_UNSPECIFIED: IndexFormat
INDEX_FORMAT_FP8_E4M3FN: IndexFormat
INDEX_FORMAT_FP8_E4M3FNUZ: IndexFormat
INDEX_FORMAT_MXFP4: IndexFormat
LAYOUT_UNSPECIFIED: Layout
LAYOUT_PLAIN: Layout
LAYOUT_SHUFFLED: Layout
LAYOUT_SHUFFLED_KEYS: Layout
KEY_SCALES_UNSPECIFIED: KeyScales
KEY_SCALES_POW2: KeyScales
KEY_SCALES_EXACT: KeyScales
LATENT_FORMAT_UNSPECIFIED: LatentFormat
LATENT_FORMAT_BFLOAT16: LatentFormat
LATENT_FORMAT_FP8_E4M3FN: LatentFormat
LATENT_FORMAT_FP8_E4M3FNUZ: LatentFormat
LATENT_FORMAT_FP8_656: LatentFormat
LATENT_FORMAT_BFLOAT16_512: LatentFormat
LATENT_FORMAT_FP8_584: LatentFormat
LATENT_FORMAT_FP8_584_FNUZ: LatentFormat
SCHEDULE_UNSPECIFIED: Schedule
SCHEDULE_LEGACY: Schedule
SCHEDULE_BALANCED: Schedule

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data", "region")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    dtype: Dtype
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    region: Region
    def __init__(self, dtype: _Optional[_Union[Dtype, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., region: _Optional[_Union[Region, _Mapping]] = ...) -> None: ...

class Region(_message.Message):
    __slots__ = ("offset", "size")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    offset: int
    size: int
    def __init__(self, offset: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class Fence(_message.Message):
    __slots__ = ("id", "abandoned")
    ID_FIELD_NUMBER: _ClassVar[int]
    ABANDONED_FIELD_NUMBER: _ClassVar[int]
    id: int
    abandoned: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, id: _Optional[int] = ..., abandoned: _Optional[_Iterable[int]] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_request_bytes", "max_reply_bytes", "max_rows", "max_cache_bytes", "max_caches", "max_scratch_bytes", "max_queue", "max_split_kv", "max_k", "max_context", "max_streams", "lane_bytes", "max_queue_bytes")
    MAX_REQUEST_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_REPLY_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    MAX_CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_CACHES_FIELD_NUMBER: _ClassVar[int]
    MAX_SCRATCH_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUE_FIELD_NUMBER: _ClassVar[int]
    MAX_SPLIT_KV_FIELD_NUMBER: _ClassVar[int]
    MAX_K_FIELD_NUMBER: _ClassVar[int]
    MAX_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    MAX_STREAMS_FIELD_NUMBER: _ClassVar[int]
    LANE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUE_BYTES_FIELD_NUMBER: _ClassVar[int]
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
    def __init__(self, max_request_bytes: _Optional[int] = ..., max_reply_bytes: _Optional[int] = ..., max_rows: _Optional[int] = ..., max_cache_bytes: _Optional[int] = ..., max_caches: _Optional[int] = ..., max_scratch_bytes: _Optional[int] = ..., max_queue: _Optional[int] = ..., max_split_kv: _Optional[int] = ..., max_k: _Optional[int] = ..., max_context: _Optional[int] = ..., max_streams: _Optional[int] = ..., lane_bytes: _Optional[int] = ..., max_queue_bytes: _Optional[int] = ...) -> None: ...

class GetServerInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetServerInfoResponse(_message.Message):
    __slots__ = ("version", "device", "device_name", "arch", "compute_units", "native_fp8", "backends", "decode_kernel", "limits", "cache_bytes", "forced_backend", "exclusions", "graph_replay", "graph_replay_failure", "triton_version")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_NAME_FIELD_NUMBER: _ClassVar[int]
    ARCH_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_UNITS_FIELD_NUMBER: _ClassVar[int]
    NATIVE_FP8_FIELD_NUMBER: _ClassVar[int]
    BACKENDS_FIELD_NUMBER: _ClassVar[int]
    DECODE_KERNEL_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    FORCED_BACKEND_FIELD_NUMBER: _ClassVar[int]
    EXCLUSIONS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_REPLAY_FIELD_NUMBER: _ClassVar[int]
    GRAPH_REPLAY_FAILURE_FIELD_NUMBER: _ClassVar[int]
    TRITON_VERSION_FIELD_NUMBER: _ClassVar[int]
    version: str
    device: str
    device_name: str
    arch: str
    compute_units: int
    native_fp8: Dtype
    backends: _containers.RepeatedScalarFieldContainer[Backend]
    decode_kernel: AttentionKernel
    limits: Limits
    cache_bytes: int
    forced_backend: Backend
    exclusions: _containers.RepeatedCompositeFieldContainer[Exclusion]
    graph_replay: GraphReplay
    graph_replay_failure: str
    triton_version: str
    def __init__(self, version: _Optional[str] = ..., device: _Optional[str] = ..., device_name: _Optional[str] = ..., arch: _Optional[str] = ..., compute_units: _Optional[int] = ..., native_fp8: _Optional[_Union[Dtype, str]] = ..., backends: _Optional[_Iterable[_Union[Backend, str]]] = ..., decode_kernel: _Optional[_Union[AttentionKernel, str]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., cache_bytes: _Optional[int] = ..., forced_backend: _Optional[_Union[Backend, str]] = ..., exclusions: _Optional[_Iterable[_Union[Exclusion, _Mapping]]] = ..., graph_replay: _Optional[_Union[GraphReplay, str]] = ..., graph_replay_failure: _Optional[str] = ..., triton_version: _Optional[str] = ...) -> None: ...

class Exclusion(_message.Message):
    __slots__ = ("backend", "variant", "reason")
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    VARIANT_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    backend: Backend
    variant: str
    reason: str
    def __init__(self, backend: _Optional[_Union[Backend, str]] = ..., variant: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class IndexCacheSpec(_message.Message):
    __slots__ = ("format", "layout", "head_dim", "block_size", "key_scales")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    HEAD_DIM_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    KEY_SCALES_FIELD_NUMBER: _ClassVar[int]
    format: IndexFormat
    layout: Layout
    head_dim: int
    block_size: int
    key_scales: KeyScales
    def __init__(self, format: _Optional[_Union[IndexFormat, str]] = ..., layout: _Optional[_Union[Layout, str]] = ..., head_dim: _Optional[int] = ..., block_size: _Optional[int] = ..., key_scales: _Optional[_Union[KeyScales, str]] = ...) -> None: ...

class KvCacheSpec(_message.Message):
    __slots__ = ("dtype", "layout", "kv_heads", "head_dim", "block_size", "token_scales")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    KV_HEADS_FIELD_NUMBER: _ClassVar[int]
    HEAD_DIM_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_SCALES_FIELD_NUMBER: _ClassVar[int]
    dtype: Dtype
    layout: Layout
    kv_heads: int
    head_dim: int
    block_size: int
    token_scales: bool
    def __init__(self, dtype: _Optional[_Union[Dtype, str]] = ..., layout: _Optional[_Union[Layout, str]] = ..., kv_heads: _Optional[int] = ..., head_dim: _Optional[int] = ..., block_size: _Optional[int] = ..., token_scales: bool = ...) -> None: ...

class LatentCacheSpec(_message.Message):
    __slots__ = ("format", "block_size")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    format: LatentFormat
    block_size: int
    def __init__(self, format: _Optional[_Union[LatentFormat, str]] = ..., block_size: _Optional[int] = ...) -> None: ...

class CompressorCacheSpec(_message.Message):
    __slots__ = ("ratio", "head_dim", "speculative_tokens")
    RATIO_FIELD_NUMBER: _ClassVar[int]
    HEAD_DIM_FIELD_NUMBER: _ClassVar[int]
    SPECULATIVE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ratio: int
    head_dim: int
    speculative_tokens: int
    def __init__(self, ratio: _Optional[int] = ..., head_dim: _Optional[int] = ..., speculative_tokens: _Optional[int] = ...) -> None: ...

class CacheSpec(_message.Message):
    __slots__ = ("index", "kv", "latent", "compressor")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    KV_FIELD_NUMBER: _ClassVar[int]
    LATENT_FIELD_NUMBER: _ClassVar[int]
    COMPRESSOR_FIELD_NUMBER: _ClassVar[int]
    index: IndexCacheSpec
    kv: KvCacheSpec
    latent: LatentCacheSpec
    compressor: CompressorCacheSpec
    def __init__(self, index: _Optional[_Union[IndexCacheSpec, _Mapping]] = ..., kv: _Optional[_Union[KvCacheSpec, _Mapping]] = ..., latent: _Optional[_Union[LatentCacheSpec, _Mapping]] = ..., compressor: _Optional[_Union[CompressorCacheSpec, _Mapping]] = ...) -> None: ...

class CacheHandle(_message.Message):
    __slots__ = ("name", "epoch")
    NAME_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    name: str
    epoch: int
    def __init__(self, name: _Optional[str] = ..., epoch: _Optional[int] = ...) -> None: ...

class Descales(_message.Message):
    __slots__ = ("k_descale", "v_descale", "kv_descale")
    K_DESCALE_FIELD_NUMBER: _ClassVar[int]
    V_DESCALE_FIELD_NUMBER: _ClassVar[int]
    KV_DESCALE_FIELD_NUMBER: _ClassVar[int]
    k_descale: _containers.RepeatedScalarFieldContainer[float]
    v_descale: _containers.RepeatedScalarFieldContainer[float]
    kv_descale: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, k_descale: _Optional[_Iterable[float]] = ..., v_descale: _Optional[_Iterable[float]] = ..., kv_descale: _Optional[_Iterable[float]] = ...) -> None: ...

class CacheInfo(_message.Message):
    __slots__ = ("handle", "spec", "layers", "num_blocks", "block_bytes", "block_format_version", "blocks_per_transfer", "descales", "idle_seconds", "last_used")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_PER_TRANSFER_FIELD_NUMBER: _ClassVar[int]
    DESCALES_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LAST_USED_FIELD_NUMBER: _ClassVar[int]
    handle: CacheHandle
    spec: CacheSpec
    layers: int
    num_blocks: int
    block_bytes: int
    block_format_version: int
    blocks_per_transfer: int
    descales: Descales
    idle_seconds: float
    last_used: float
    def __init__(self, handle: _Optional[_Union[CacheHandle, _Mapping]] = ..., spec: _Optional[_Union[CacheSpec, _Mapping]] = ..., layers: _Optional[int] = ..., num_blocks: _Optional[int] = ..., block_bytes: _Optional[int] = ..., block_format_version: _Optional[int] = ..., blocks_per_transfer: _Optional[int] = ..., descales: _Optional[_Union[Descales, _Mapping]] = ..., idle_seconds: _Optional[float] = ..., last_used: _Optional[float] = ...) -> None: ...

class CacheLayer(_message.Message):
    __slots__ = ("handle", "layer")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    handle: CacheHandle
    layer: int
    def __init__(self, handle: _Optional[_Union[CacheHandle, _Mapping]] = ..., layer: _Optional[int] = ...) -> None: ...

class InlineCache(_message.Message):
    __slots__ = ("spec", "blocks")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    spec: CacheSpec
    blocks: Tensor
    def __init__(self, spec: _Optional[_Union[CacheSpec, _Mapping]] = ..., blocks: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class ContiguousKeys(_message.Message):
    __slots__ = ("keys", "key_scales")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    KEY_SCALES_FIELD_NUMBER: _ClassVar[int]
    keys: Tensor
    key_scales: Tensor
    def __init__(self, keys: _Optional[_Union[Tensor, _Mapping]] = ..., key_scales: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class CacheSource(_message.Message):
    __slots__ = ("resident", "inline", "contiguous")
    RESIDENT_FIELD_NUMBER: _ClassVar[int]
    INLINE_FIELD_NUMBER: _ClassVar[int]
    CONTIGUOUS_FIELD_NUMBER: _ClassVar[int]
    resident: CacheLayer
    inline: InlineCache
    contiguous: ContiguousKeys
    def __init__(self, resident: _Optional[_Union[CacheLayer, _Mapping]] = ..., inline: _Optional[_Union[InlineCache, _Mapping]] = ..., contiguous: _Optional[_Union[ContiguousKeys, _Mapping]] = ...) -> None: ...

class CallShape(_message.Message):
    __slots__ = ("heads", "q_dtype", "tokens_dtype", "weights_dtype", "q_scales", "sinks", "softcap", "alibi", "backend")
    HEADS_FIELD_NUMBER: _ClassVar[int]
    Q_DTYPE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_DTYPE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_DTYPE_FIELD_NUMBER: _ClassVar[int]
    Q_SCALES_FIELD_NUMBER: _ClassVar[int]
    SINKS_FIELD_NUMBER: _ClassVar[int]
    SOFTCAP_FIELD_NUMBER: _ClassVar[int]
    ALIBI_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    heads: int
    q_dtype: Dtype
    tokens_dtype: Dtype
    weights_dtype: Dtype
    q_scales: bool
    sinks: bool
    softcap: bool
    alibi: bool
    backend: Backend
    def __init__(self, heads: _Optional[int] = ..., q_dtype: _Optional[_Union[Dtype, str]] = ..., tokens_dtype: _Optional[_Union[Dtype, str]] = ..., weights_dtype: _Optional[_Union[Dtype, str]] = ..., q_scales: bool = ..., sinks: bool = ..., softcap: bool = ..., alibi: bool = ..., backend: _Optional[_Union[Backend, str]] = ...) -> None: ...

class CreateCacheRequest(_message.Message):
    __slots__ = ("name", "spec", "layers", "num_blocks", "warm", "exist_ok", "idle_seconds", "descales")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    WARM_FIELD_NUMBER: _ClassVar[int]
    EXIST_OK_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DESCALES_FIELD_NUMBER: _ClassVar[int]
    name: str
    spec: CacheSpec
    layers: int
    num_blocks: int
    warm: _containers.RepeatedCompositeFieldContainer[CallShape]
    exist_ok: bool
    idle_seconds: float
    descales: Descales
    def __init__(self, name: _Optional[str] = ..., spec: _Optional[_Union[CacheSpec, _Mapping]] = ..., layers: _Optional[int] = ..., num_blocks: _Optional[int] = ..., warm: _Optional[_Iterable[_Union[CallShape, _Mapping]]] = ..., exist_ok: bool = ..., idle_seconds: _Optional[float] = ..., descales: _Optional[_Union[Descales, _Mapping]] = ...) -> None: ...

class WarmCacheRequest(_message.Message):
    __slots__ = ("handle", "shapes")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    SHAPES_FIELD_NUMBER: _ClassVar[int]
    handle: CacheHandle
    shapes: _containers.RepeatedCompositeFieldContainer[CallShape]
    def __init__(self, handle: _Optional[_Union[CacheHandle, _Mapping]] = ..., shapes: _Optional[_Iterable[_Union[CallShape, _Mapping]]] = ...) -> None: ...

class WarmCacheResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CreateCacheResponse(_message.Message):
    __slots__ = ("cache",)
    CACHE_FIELD_NUMBER: _ClassVar[int]
    cache: CacheInfo
    def __init__(self, cache: _Optional[_Union[CacheInfo, _Mapping]] = ...) -> None: ...

class GetCacheRequest(_message.Message):
    __slots__ = ("name", "epoch")
    NAME_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    name: str
    epoch: int
    def __init__(self, name: _Optional[str] = ..., epoch: _Optional[int] = ...) -> None: ...

class GetCacheResponse(_message.Message):
    __slots__ = ("cache",)
    CACHE_FIELD_NUMBER: _ClassVar[int]
    cache: CacheInfo
    def __init__(self, cache: _Optional[_Union[CacheInfo, _Mapping]] = ...) -> None: ...

class ListCachesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListCachesResponse(_message.Message):
    __slots__ = ("caches",)
    CACHES_FIELD_NUMBER: _ClassVar[int]
    caches: _containers.RepeatedCompositeFieldContainer[CacheInfo]
    def __init__(self, caches: _Optional[_Iterable[_Union[CacheInfo, _Mapping]]] = ...) -> None: ...

class DeleteCacheRequest(_message.Message):
    __slots__ = ("handle",)
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    handle: CacheHandle
    def __init__(self, handle: _Optional[_Union[CacheHandle, _Mapping]] = ...) -> None: ...

class DeleteCacheResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class NewTokens(_message.Message):
    __slots__ = ("keys", "values", "slots", "key_scales", "value_scales")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    KEY_SCALES_FIELD_NUMBER: _ClassVar[int]
    VALUE_SCALES_FIELD_NUMBER: _ClassVar[int]
    keys: Tensor
    values: Tensor
    slots: Tensor
    key_scales: Tensor
    value_scales: Tensor
    def __init__(self, keys: _Optional[_Union[Tensor, _Mapping]] = ..., values: _Optional[_Union[Tensor, _Mapping]] = ..., slots: _Optional[_Union[Tensor, _Mapping]] = ..., key_scales: _Optional[_Union[Tensor, _Mapping]] = ..., value_scales: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class Timings(_message.Message):
    __slots__ = ("validate", "queue", "copy_in", "kernel", "copy_out")
    VALIDATE_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    COPY_IN_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    COPY_OUT_FIELD_NUMBER: _ClassVar[int]
    validate: float
    queue: float
    copy_in: float
    kernel: float
    copy_out: float
    def __init__(self, validate: _Optional[float] = ..., queue: _Optional[float] = ..., copy_in: _Optional[float] = ..., kernel: _Optional[float] = ..., copy_out: _Optional[float] = ...) -> None: ...

class WriteRequest(_message.Message):
    __slots__ = ("cache", "tokens", "k_descale", "v_descale", "fence", "backend", "kv_descale")
    CACHE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    K_DESCALE_FIELD_NUMBER: _ClassVar[int]
    V_DESCALE_FIELD_NUMBER: _ClassVar[int]
    FENCE_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    KV_DESCALE_FIELD_NUMBER: _ClassVar[int]
    cache: CacheLayer
    tokens: NewTokens
    k_descale: float
    v_descale: float
    fence: Fence
    backend: Backend
    kv_descale: float
    def __init__(self, cache: _Optional[_Union[CacheLayer, _Mapping]] = ..., tokens: _Optional[_Union[NewTokens, _Mapping]] = ..., k_descale: _Optional[float] = ..., v_descale: _Optional[float] = ..., fence: _Optional[_Union[Fence, _Mapping]] = ..., backend: _Optional[_Union[Backend, str]] = ..., kv_descale: _Optional[float] = ...) -> None: ...

class WriteResponse(_message.Message):
    __slots__ = ("timings",)
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    timings: Timings
    def __init__(self, timings: _Optional[_Union[Timings, _Mapping]] = ...) -> None: ...

class ImportBlocksRequest(_message.Message):
    __slots__ = ("cache", "block_ids", "blocks", "layout", "block_format_version", "fence", "spec", "descales", "positions")
    CACHE_FIELD_NUMBER: _ClassVar[int]
    BLOCK_IDS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
    FENCE_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    DESCALES_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    cache: CacheLayer
    block_ids: Tensor
    blocks: Tensor
    layout: Layout
    block_format_version: int
    fence: Fence
    spec: CacheSpec
    descales: Descales
    positions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, cache: _Optional[_Union[CacheLayer, _Mapping]] = ..., block_ids: _Optional[_Union[Tensor, _Mapping]] = ..., blocks: _Optional[_Union[Tensor, _Mapping]] = ..., layout: _Optional[_Union[Layout, str]] = ..., block_format_version: _Optional[int] = ..., fence: _Optional[_Union[Fence, _Mapping]] = ..., spec: _Optional[_Union[CacheSpec, _Mapping]] = ..., descales: _Optional[_Union[Descales, _Mapping]] = ..., positions: _Optional[_Iterable[int]] = ...) -> None: ...

class ImportBlocksResponse(_message.Message):
    __slots__ = ("timings",)
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    timings: Timings
    def __init__(self, timings: _Optional[_Union[Timings, _Mapping]] = ...) -> None: ...

class ExportBlocksRequest(_message.Message):
    __slots__ = ("cache", "block_ids", "layout")
    CACHE_FIELD_NUMBER: _ClassVar[int]
    BLOCK_IDS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    cache: CacheLayer
    block_ids: Tensor
    layout: Layout
    def __init__(self, cache: _Optional[_Union[CacheLayer, _Mapping]] = ..., block_ids: _Optional[_Union[Tensor, _Mapping]] = ..., layout: _Optional[_Union[Layout, str]] = ...) -> None: ...

class ExportBlocksResponse(_message.Message):
    __slots__ = ("blocks", "timings", "spec", "descales", "positions")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    DESCALES_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    blocks: Tensor
    timings: Timings
    spec: CacheSpec
    descales: Descales
    positions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, blocks: _Optional[_Union[Tensor, _Mapping]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., spec: _Optional[_Union[CacheSpec, _Mapping]] = ..., descales: _Optional[_Union[Descales, _Mapping]] = ..., positions: _Optional[_Iterable[int]] = ...) -> None: ...

class CopyBlocksRequest(_message.Message):
    __slots__ = ("handle", "layer", "source_ids", "target_ids", "fence")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    SOURCE_IDS_FIELD_NUMBER: _ClassVar[int]
    TARGET_IDS_FIELD_NUMBER: _ClassVar[int]
    FENCE_FIELD_NUMBER: _ClassVar[int]
    handle: CacheHandle
    layer: int
    source_ids: Tensor
    target_ids: Tensor
    fence: Fence
    def __init__(self, handle: _Optional[_Union[CacheHandle, _Mapping]] = ..., layer: _Optional[int] = ..., source_ids: _Optional[_Union[Tensor, _Mapping]] = ..., target_ids: _Optional[_Union[Tensor, _Mapping]] = ..., fence: _Optional[_Union[Fence, _Mapping]] = ...) -> None: ...

class CopyBlocksResponse(_message.Message):
    __slots__ = ("timings",)
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    timings: Timings
    def __init__(self, timings: _Optional[_Union[Timings, _Mapping]] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("block_tables", "context_lens", "cu_seqlens_q", "row_sequences", "row_starts", "row_ends", "entry_tables", "state_ids")
    BLOCK_TABLES_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_LENS_FIELD_NUMBER: _ClassVar[int]
    CU_SEQLENS_Q_FIELD_NUMBER: _ClassVar[int]
    ROW_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    ROW_STARTS_FIELD_NUMBER: _ClassVar[int]
    ROW_ENDS_FIELD_NUMBER: _ClassVar[int]
    ENTRY_TABLES_FIELD_NUMBER: _ClassVar[int]
    STATE_IDS_FIELD_NUMBER: _ClassVar[int]
    block_tables: Tensor
    context_lens: Tensor
    cu_seqlens_q: Tensor
    row_sequences: Tensor
    row_starts: Tensor
    row_ends: Tensor
    entry_tables: Tensor
    state_ids: Tensor
    def __init__(self, block_tables: _Optional[_Union[Tensor, _Mapping]] = ..., context_lens: _Optional[_Union[Tensor, _Mapping]] = ..., cu_seqlens_q: _Optional[_Union[Tensor, _Mapping]] = ..., row_sequences: _Optional[_Union[Tensor, _Mapping]] = ..., row_starts: _Optional[_Union[Tensor, _Mapping]] = ..., row_ends: _Optional[_Union[Tensor, _Mapping]] = ..., entry_tables: _Optional[_Union[Tensor, _Mapping]] = ..., state_ids: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class Execution(_message.Message):
    __slots__ = ("split_kv", "schedule", "backend")
    SPLIT_KV_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    split_kv: int
    schedule: Schedule
    backend: Backend
    def __init__(self, split_kv: _Optional[int] = ..., schedule: _Optional[_Union[Schedule, str]] = ..., backend: _Optional[_Union[Backend, str]] = ...) -> None: ...

class IndexQueries(_message.Message):
    __slots__ = ("q", "weights", "q_scales")
    Q_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    Q_SCALES_FIELD_NUMBER: _ClassVar[int]
    q: Tensor
    weights: Tensor
    q_scales: Tensor
    def __init__(self, q: _Optional[_Union[Tensor, _Mapping]] = ..., weights: _Optional[_Union[Tensor, _Mapping]] = ..., q_scales: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class LogitsRequest(_message.Message):
    __slots__ = ("cache", "queries", "batch", "execution", "append", "width", "fence", "attachment")
    CACHE_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    APPEND_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    FENCE_FIELD_NUMBER: _ClassVar[int]
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    cache: CacheSource
    queries: IndexQueries
    batch: Batch
    execution: Execution
    append: NewTokens
    width: int
    fence: Fence
    attachment: bytes
    def __init__(self, cache: _Optional[_Union[CacheSource, _Mapping]] = ..., queries: _Optional[_Union[IndexQueries, _Mapping]] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., append: _Optional[_Union[NewTokens, _Mapping]] = ..., width: _Optional[int] = ..., fence: _Optional[_Union[Fence, _Mapping]] = ..., attachment: _Optional[bytes] = ...) -> None: ...

class LogitsResponse(_message.Message):
    __slots__ = ("logits", "execution", "timings", "attachment")
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    logits: Tensor
    execution: Execution
    timings: Timings
    attachment: bytes
    def __init__(self, logits: _Optional[_Union[Tensor, _Mapping]] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., attachment: _Optional[bytes] = ...) -> None: ...

class SelectRequest(_message.Message):
    __slots__ = ("cache", "queries", "batch", "execution", "append", "k", "return_scores", "return_slots", "fence", "attachment")
    CACHE_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    APPEND_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    RETURN_SCORES_FIELD_NUMBER: _ClassVar[int]
    RETURN_SLOTS_FIELD_NUMBER: _ClassVar[int]
    FENCE_FIELD_NUMBER: _ClassVar[int]
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    cache: CacheSource
    queries: IndexQueries
    batch: Batch
    execution: Execution
    append: NewTokens
    k: int
    return_scores: bool
    return_slots: bool
    fence: Fence
    attachment: bytes
    def __init__(self, cache: _Optional[_Union[CacheSource, _Mapping]] = ..., queries: _Optional[_Union[IndexQueries, _Mapping]] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., append: _Optional[_Union[NewTokens, _Mapping]] = ..., k: _Optional[int] = ..., return_scores: bool = ..., return_slots: bool = ..., fence: _Optional[_Union[Fence, _Mapping]] = ..., attachment: _Optional[bytes] = ...) -> None: ...

class SelectResponse(_message.Message):
    __slots__ = ("indices", "scores", "slots", "nan_count", "execution", "timings", "attachment")
    INDICES_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    NAN_COUNT_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    indices: Tensor
    scores: Tensor
    slots: Tensor
    nan_count: int
    execution: Execution
    timings: Timings
    attachment: bytes
    def __init__(self, indices: _Optional[_Union[Tensor, _Mapping]] = ..., scores: _Optional[_Union[Tensor, _Mapping]] = ..., slots: _Optional[_Union[Tensor, _Mapping]] = ..., nan_count: _Optional[int] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., attachment: _Optional[bytes] = ...) -> None: ...

class AttendRequest(_message.Message):
    __slots__ = ("cache", "q", "batch", "execution", "append", "kernel", "window", "softmax_scale", "softcap", "sinks", "alibi_slopes", "q_descale", "k_descale", "v_descale", "return_lse", "fence", "attachment")
    CACHE_FIELD_NUMBER: _ClassVar[int]
    Q_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    APPEND_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    SOFTMAX_SCALE_FIELD_NUMBER: _ClassVar[int]
    SOFTCAP_FIELD_NUMBER: _ClassVar[int]
    SINKS_FIELD_NUMBER: _ClassVar[int]
    ALIBI_SLOPES_FIELD_NUMBER: _ClassVar[int]
    Q_DESCALE_FIELD_NUMBER: _ClassVar[int]
    K_DESCALE_FIELD_NUMBER: _ClassVar[int]
    V_DESCALE_FIELD_NUMBER: _ClassVar[int]
    RETURN_LSE_FIELD_NUMBER: _ClassVar[int]
    FENCE_FIELD_NUMBER: _ClassVar[int]
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    cache: CacheSource
    q: Tensor
    batch: Batch
    execution: Execution
    append: NewTokens
    kernel: AttentionKernel
    window: int
    softmax_scale: float
    softcap: float
    sinks: Tensor
    alibi_slopes: Tensor
    q_descale: float
    k_descale: float
    v_descale: float
    return_lse: bool
    fence: Fence
    attachment: bytes
    def __init__(self, cache: _Optional[_Union[CacheSource, _Mapping]] = ..., q: _Optional[_Union[Tensor, _Mapping]] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., append: _Optional[_Union[NewTokens, _Mapping]] = ..., kernel: _Optional[_Union[AttentionKernel, str]] = ..., window: _Optional[int] = ..., softmax_scale: _Optional[float] = ..., softcap: _Optional[float] = ..., sinks: _Optional[_Union[Tensor, _Mapping]] = ..., alibi_slopes: _Optional[_Union[Tensor, _Mapping]] = ..., q_descale: _Optional[float] = ..., k_descale: _Optional[float] = ..., v_descale: _Optional[float] = ..., return_lse: bool = ..., fence: _Optional[_Union[Fence, _Mapping]] = ..., attachment: _Optional[bytes] = ...) -> None: ...

class AttendResponse(_message.Message):
    __slots__ = ("output", "lse", "kernel", "execution", "timings", "attachment")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    LSE_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    output: Tensor
    lse: Tensor
    kernel: AttentionKernel
    execution: Execution
    timings: Timings
    attachment: bytes
    def __init__(self, output: _Optional[_Union[Tensor, _Mapping]] = ..., lse: _Optional[_Union[Tensor, _Mapping]] = ..., kernel: _Optional[_Union[AttentionKernel, str]] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., attachment: _Optional[bytes] = ...) -> None: ...

class LatentAttendRequest(_message.Message):
    __slots__ = ("cache", "q", "batch", "execution", "append", "indices", "reuse_top_k", "window", "softmax_scale", "sinks", "q_descale", "kv_descale", "return_lse", "fence", "selector", "attachment")
    CACHE_FIELD_NUMBER: _ClassVar[int]
    Q_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    APPEND_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    REUSE_TOP_K_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    SOFTMAX_SCALE_FIELD_NUMBER: _ClassVar[int]
    SINKS_FIELD_NUMBER: _ClassVar[int]
    Q_DESCALE_FIELD_NUMBER: _ClassVar[int]
    KV_DESCALE_FIELD_NUMBER: _ClassVar[int]
    RETURN_LSE_FIELD_NUMBER: _ClassVar[int]
    FENCE_FIELD_NUMBER: _ClassVar[int]
    SELECTOR_FIELD_NUMBER: _ClassVar[int]
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    cache: CacheSource
    q: Tensor
    batch: Batch
    execution: Execution
    append: NewTokens
    indices: Tensor
    reuse_top_k: int
    window: int
    softmax_scale: float
    sinks: Tensor
    q_descale: float
    kv_descale: float
    return_lse: bool
    fence: Fence
    selector: CacheLayer
    attachment: bytes
    def __init__(self, cache: _Optional[_Union[CacheSource, _Mapping]] = ..., q: _Optional[_Union[Tensor, _Mapping]] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., append: _Optional[_Union[NewTokens, _Mapping]] = ..., indices: _Optional[_Union[Tensor, _Mapping]] = ..., reuse_top_k: _Optional[int] = ..., window: _Optional[int] = ..., softmax_scale: _Optional[float] = ..., sinks: _Optional[_Union[Tensor, _Mapping]] = ..., q_descale: _Optional[float] = ..., kv_descale: _Optional[float] = ..., return_lse: bool = ..., fence: _Optional[_Union[Fence, _Mapping]] = ..., selector: _Optional[_Union[CacheLayer, _Mapping]] = ..., attachment: _Optional[bytes] = ...) -> None: ...

class LatentAttendResponse(_message.Message):
    __slots__ = ("output", "lse", "execution", "timings", "attachment")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    LSE_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    output: Tensor
    lse: Tensor
    execution: Execution
    timings: Timings
    attachment: bytes
    def __init__(self, output: _Optional[_Union[Tensor, _Mapping]] = ..., lse: _Optional[_Union[Tensor, _Mapping]] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., attachment: _Optional[bytes] = ...) -> None: ...

class IndexedTokens(_message.Message):
    __slots__ = ("keys", "index_keys", "slots", "key_scales", "index_key_scales")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    INDEX_KEYS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    KEY_SCALES_FIELD_NUMBER: _ClassVar[int]
    INDEX_KEY_SCALES_FIELD_NUMBER: _ClassVar[int]
    keys: Tensor
    index_keys: Tensor
    slots: Tensor
    key_scales: Tensor
    index_key_scales: Tensor
    def __init__(self, keys: _Optional[_Union[Tensor, _Mapping]] = ..., index_keys: _Optional[_Union[Tensor, _Mapping]] = ..., slots: _Optional[_Union[Tensor, _Mapping]] = ..., key_scales: _Optional[_Union[Tensor, _Mapping]] = ..., index_key_scales: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class SelectAttendRequest(_message.Message):
    __slots__ = ("cache", "index", "q", "index_q", "weights", "index_q_scales", "batch", "execution", "append", "k", "softmax_scale", "sinks", "q_descale", "kv_descale", "return_lse", "return_indices", "fence", "attachment")
    CACHE_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    Q_FIELD_NUMBER: _ClassVar[int]
    INDEX_Q_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    INDEX_Q_SCALES_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    APPEND_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    SOFTMAX_SCALE_FIELD_NUMBER: _ClassVar[int]
    SINKS_FIELD_NUMBER: _ClassVar[int]
    Q_DESCALE_FIELD_NUMBER: _ClassVar[int]
    KV_DESCALE_FIELD_NUMBER: _ClassVar[int]
    RETURN_LSE_FIELD_NUMBER: _ClassVar[int]
    RETURN_INDICES_FIELD_NUMBER: _ClassVar[int]
    FENCE_FIELD_NUMBER: _ClassVar[int]
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    cache: CacheSource
    index: CacheLayer
    q: Tensor
    index_q: Tensor
    weights: Tensor
    index_q_scales: Tensor
    batch: Batch
    execution: Execution
    append: IndexedTokens
    k: int
    softmax_scale: float
    sinks: Tensor
    q_descale: float
    kv_descale: float
    return_lse: bool
    return_indices: bool
    fence: Fence
    attachment: bytes
    def __init__(self, cache: _Optional[_Union[CacheSource, _Mapping]] = ..., index: _Optional[_Union[CacheLayer, _Mapping]] = ..., q: _Optional[_Union[Tensor, _Mapping]] = ..., index_q: _Optional[_Union[Tensor, _Mapping]] = ..., weights: _Optional[_Union[Tensor, _Mapping]] = ..., index_q_scales: _Optional[_Union[Tensor, _Mapping]] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., append: _Optional[_Union[IndexedTokens, _Mapping]] = ..., k: _Optional[int] = ..., softmax_scale: _Optional[float] = ..., sinks: _Optional[_Union[Tensor, _Mapping]] = ..., q_descale: _Optional[float] = ..., kv_descale: _Optional[float] = ..., return_lse: bool = ..., return_indices: bool = ..., fence: _Optional[_Union[Fence, _Mapping]] = ..., attachment: _Optional[bytes] = ...) -> None: ...

class SelectAttendResponse(_message.Message):
    __slots__ = ("output", "lse", "indices", "nan_count", "execution", "timings", "attachment")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    LSE_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    NAN_COUNT_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    output: Tensor
    lse: Tensor
    indices: Tensor
    nan_count: int
    execution: Execution
    timings: Timings
    attachment: bytes
    def __init__(self, output: _Optional[_Union[Tensor, _Mapping]] = ..., lse: _Optional[_Union[Tensor, _Mapping]] = ..., indices: _Optional[_Union[Tensor, _Mapping]] = ..., nan_count: _Optional[int] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., attachment: _Optional[bytes] = ...) -> None: ...

class V4Tokens(_message.Message):
    __slots__ = ("keys", "slots", "entry_kv", "entry_gates", "index_kv", "index_gates")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    ENTRY_KV_FIELD_NUMBER: _ClassVar[int]
    ENTRY_GATES_FIELD_NUMBER: _ClassVar[int]
    INDEX_KV_FIELD_NUMBER: _ClassVar[int]
    INDEX_GATES_FIELD_NUMBER: _ClassVar[int]
    keys: Tensor
    slots: Tensor
    entry_kv: Tensor
    entry_gates: Tensor
    index_kv: Tensor
    index_gates: Tensor
    def __init__(self, keys: _Optional[_Union[Tensor, _Mapping]] = ..., slots: _Optional[_Union[Tensor, _Mapping]] = ..., entry_kv: _Optional[_Union[Tensor, _Mapping]] = ..., entry_gates: _Optional[_Union[Tensor, _Mapping]] = ..., index_kv: _Optional[_Union[Tensor, _Mapping]] = ..., index_gates: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class V4AttendRequest(_message.Message):
    __slots__ = ("cache", "q", "batch", "execution", "append", "norm_weight", "frequencies", "sinks", "softmax_scale", "window", "return_lse", "fence", "norm_eps", "entries", "entry_state", "entry_norm_weight", "indices", "index", "index_state", "index_norm_weight", "index_q", "weights", "k", "hadamard", "return_indices", "attachment")
    CACHE_FIELD_NUMBER: _ClassVar[int]
    Q_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    APPEND_FIELD_NUMBER: _ClassVar[int]
    NORM_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    FREQUENCIES_FIELD_NUMBER: _ClassVar[int]
    SINKS_FIELD_NUMBER: _ClassVar[int]
    SOFTMAX_SCALE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    RETURN_LSE_FIELD_NUMBER: _ClassVar[int]
    FENCE_FIELD_NUMBER: _ClassVar[int]
    NORM_EPS_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    ENTRY_STATE_FIELD_NUMBER: _ClassVar[int]
    ENTRY_NORM_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    INDEX_STATE_FIELD_NUMBER: _ClassVar[int]
    INDEX_NORM_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    INDEX_Q_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    HADAMARD_FIELD_NUMBER: _ClassVar[int]
    RETURN_INDICES_FIELD_NUMBER: _ClassVar[int]
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    cache: CacheSource
    q: Tensor
    batch: Batch
    execution: Execution
    append: V4Tokens
    norm_weight: Tensor
    frequencies: Tensor
    sinks: Tensor
    softmax_scale: float
    window: int
    return_lse: bool
    fence: Fence
    norm_eps: float
    entries: CacheLayer
    entry_state: CacheLayer
    entry_norm_weight: Tensor
    indices: Tensor
    index: CacheLayer
    index_state: CacheLayer
    index_norm_weight: Tensor
    index_q: Tensor
    weights: Tensor
    k: int
    hadamard: bool
    return_indices: bool
    attachment: bytes
    def __init__(self, cache: _Optional[_Union[CacheSource, _Mapping]] = ..., q: _Optional[_Union[Tensor, _Mapping]] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., append: _Optional[_Union[V4Tokens, _Mapping]] = ..., norm_weight: _Optional[_Union[Tensor, _Mapping]] = ..., frequencies: _Optional[_Union[Tensor, _Mapping]] = ..., sinks: _Optional[_Union[Tensor, _Mapping]] = ..., softmax_scale: _Optional[float] = ..., window: _Optional[int] = ..., return_lse: bool = ..., fence: _Optional[_Union[Fence, _Mapping]] = ..., norm_eps: _Optional[float] = ..., entries: _Optional[_Union[CacheLayer, _Mapping]] = ..., entry_state: _Optional[_Union[CacheLayer, _Mapping]] = ..., entry_norm_weight: _Optional[_Union[Tensor, _Mapping]] = ..., indices: _Optional[_Union[Tensor, _Mapping]] = ..., index: _Optional[_Union[CacheLayer, _Mapping]] = ..., index_state: _Optional[_Union[CacheLayer, _Mapping]] = ..., index_norm_weight: _Optional[_Union[Tensor, _Mapping]] = ..., index_q: _Optional[_Union[Tensor, _Mapping]] = ..., weights: _Optional[_Union[Tensor, _Mapping]] = ..., k: _Optional[int] = ..., hadamard: bool = ..., return_indices: bool = ..., attachment: _Optional[bytes] = ...) -> None: ...

class V4AttendResponse(_message.Message):
    __slots__ = ("output", "lse", "indices", "nan_count", "execution", "timings", "attachment")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    LSE_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    NAN_COUNT_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    output: Tensor
    lse: Tensor
    indices: Tensor
    nan_count: int
    execution: Execution
    timings: Timings
    attachment: bytes
    def __init__(self, output: _Optional[_Union[Tensor, _Mapping]] = ..., lse: _Optional[_Union[Tensor, _Mapping]] = ..., indices: _Optional[_Union[Tensor, _Mapping]] = ..., nan_count: _Optional[int] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., attachment: _Optional[bytes] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("batch", "slots", "id", "series")
    BATCH_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    SERIES_FIELD_NUMBER: _ClassVar[int]
    batch: Batch
    slots: Tensor
    id: int
    series: int
    def __init__(self, batch: _Optional[_Union[Batch, _Mapping]] = ..., slots: _Optional[_Union[Tensor, _Mapping]] = ..., id: _Optional[int] = ..., series: _Optional[int] = ...) -> None: ...

class RunStepsRequest(_message.Message):
    __slots__ = ("step", "open", "timeout", "logits", "select", "attend", "latent_attend", "select_attend", "v4_attend", "write", "import_blocks", "export_blocks", "bound_call", "advance", "bind", "large_messages", "chunk_of", "attachment")
    STEP_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    SELECT_FIELD_NUMBER: _ClassVar[int]
    ATTEND_FIELD_NUMBER: _ClassVar[int]
    LATENT_ATTEND_FIELD_NUMBER: _ClassVar[int]
    SELECT_ATTEND_FIELD_NUMBER: _ClassVar[int]
    V4_ATTEND_FIELD_NUMBER: _ClassVar[int]
    WRITE_FIELD_NUMBER: _ClassVar[int]
    IMPORT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    EXPORT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BOUND_CALL_FIELD_NUMBER: _ClassVar[int]
    ADVANCE_FIELD_NUMBER: _ClassVar[int]
    BIND_FIELD_NUMBER: _ClassVar[int]
    LARGE_MESSAGES_FIELD_NUMBER: _ClassVar[int]
    CHUNK_OF_FIELD_NUMBER: _ClassVar[int]
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    step: int
    open: Step
    timeout: float
    logits: LogitsRequest
    select: SelectRequest
    attend: AttendRequest
    latent_attend: LatentAttendRequest
    select_attend: SelectAttendRequest
    v4_attend: V4AttendRequest
    write: WriteRequest
    import_blocks: ImportBlocksRequest
    export_blocks: ExportBlocksRequest
    bound_call: bytes
    advance: int
    bind: int
    large_messages: bool
    chunk_of: int
    attachment: bytes
    def __init__(self, step: _Optional[int] = ..., open: _Optional[_Union[Step, _Mapping]] = ..., timeout: _Optional[float] = ..., logits: _Optional[_Union[LogitsRequest, _Mapping]] = ..., select: _Optional[_Union[SelectRequest, _Mapping]] = ..., attend: _Optional[_Union[AttendRequest, _Mapping]] = ..., latent_attend: _Optional[_Union[LatentAttendRequest, _Mapping]] = ..., select_attend: _Optional[_Union[SelectAttendRequest, _Mapping]] = ..., v4_attend: _Optional[_Union[V4AttendRequest, _Mapping]] = ..., write: _Optional[_Union[WriteRequest, _Mapping]] = ..., import_blocks: _Optional[_Union[ImportBlocksRequest, _Mapping]] = ..., export_blocks: _Optional[_Union[ExportBlocksRequest, _Mapping]] = ..., bound_call: _Optional[bytes] = ..., advance: _Optional[int] = ..., bind: _Optional[int] = ..., large_messages: bool = ..., chunk_of: _Optional[int] = ..., attachment: _Optional[bytes] = ...) -> None: ...

class Place(_message.Message):
    __slots__ = ("name", "offset", "strides")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    STRIDES_FIELD_NUMBER: _ClassVar[int]
    name: str
    offset: int
    strides: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., offset: _Optional[int] = ..., strides: _Optional[_Iterable[int]] = ...) -> None: ...

class Binding(_message.Message):
    __slots__ = ("scalars", "tensors", "results", "request_end", "is_write")
    SCALARS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_END_FIELD_NUMBER: _ClassVar[int]
    IS_WRITE_FIELD_NUMBER: _ClassVar[int]
    scalars: _containers.RepeatedScalarFieldContainer[str]
    tensors: _containers.RepeatedCompositeFieldContainer[Place]
    results: _containers.RepeatedCompositeFieldContainer[Place]
    request_end: int
    is_write: bool
    def __init__(self, scalars: _Optional[_Iterable[str]] = ..., tensors: _Optional[_Iterable[_Union[Place, _Mapping]]] = ..., results: _Optional[_Iterable[_Union[Place, _Mapping]]] = ..., request_end: _Optional[int] = ..., is_write: bool = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("code", "message", "request_id")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    request_id: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class RunStepsResponse(_message.Message):
    __slots__ = ("failure", "logits", "select", "attend", "latent_attend", "select_attend", "v4_attend", "write", "import_blocks", "export_blocks", "bound_reply", "unbound", "advanced", "binding", "chunk_of", "attachment")
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    SELECT_FIELD_NUMBER: _ClassVar[int]
    ATTEND_FIELD_NUMBER: _ClassVar[int]
    LATENT_ATTEND_FIELD_NUMBER: _ClassVar[int]
    SELECT_ATTEND_FIELD_NUMBER: _ClassVar[int]
    V4_ATTEND_FIELD_NUMBER: _ClassVar[int]
    WRITE_FIELD_NUMBER: _ClassVar[int]
    IMPORT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    EXPORT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BOUND_REPLY_FIELD_NUMBER: _ClassVar[int]
    UNBOUND_FIELD_NUMBER: _ClassVar[int]
    ADVANCED_FIELD_NUMBER: _ClassVar[int]
    BINDING_FIELD_NUMBER: _ClassVar[int]
    CHUNK_OF_FIELD_NUMBER: _ClassVar[int]
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    failure: Failure
    logits: LogitsResponse
    select: SelectResponse
    attend: AttendResponse
    latent_attend: LatentAttendResponse
    select_attend: SelectAttendResponse
    v4_attend: V4AttendResponse
    write: WriteResponse
    import_blocks: ImportBlocksResponse
    export_blocks: ExportBlocksResponse
    bound_reply: bytes
    unbound: bool
    advanced: Execution
    binding: Binding
    chunk_of: int
    attachment: bytes
    def __init__(self, failure: _Optional[_Union[Failure, _Mapping]] = ..., logits: _Optional[_Union[LogitsResponse, _Mapping]] = ..., select: _Optional[_Union[SelectResponse, _Mapping]] = ..., attend: _Optional[_Union[AttendResponse, _Mapping]] = ..., latent_attend: _Optional[_Union[LatentAttendResponse, _Mapping]] = ..., select_attend: _Optional[_Union[SelectAttendResponse, _Mapping]] = ..., v4_attend: _Optional[_Union[V4AttendResponse, _Mapping]] = ..., write: _Optional[_Union[WriteResponse, _Mapping]] = ..., import_blocks: _Optional[_Union[ImportBlocksResponse, _Mapping]] = ..., export_blocks: _Optional[_Union[ExportBlocksResponse, _Mapping]] = ..., bound_reply: _Optional[bytes] = ..., unbound: bool = ..., advanced: _Optional[_Union[Execution, _Mapping]] = ..., binding: _Optional[_Union[Binding, _Mapping]] = ..., chunk_of: _Optional[int] = ..., attachment: _Optional[bytes] = ...) -> None: ...

class OpenLaneRequest(_message.Message):
    __slots__ = ("bound_calls", "tcp")
    BOUND_CALLS_FIELD_NUMBER: _ClassVar[int]
    TCP_FIELD_NUMBER: _ClassVar[int]
    bound_calls: bool
    tcp: bool
    def __init__(self, bound_calls: bool = ..., tcp: bool = ...) -> None: ...

class OpenLaneResponse(_message.Message):
    __slots__ = ("socket", "token", "size", "bound_offset", "large_messages", "port")
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    BOUND_OFFSET_FIELD_NUMBER: _ClassVar[int]
    LARGE_MESSAGES_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    socket: str
    token: bytes
    size: int
    bound_offset: int
    large_messages: bool
    port: int
    def __init__(self, socket: _Optional[str] = ..., token: _Optional[bytes] = ..., size: _Optional[int] = ..., bound_offset: _Optional[int] = ..., large_messages: bool = ..., port: _Optional[int] = ...) -> None: ...
