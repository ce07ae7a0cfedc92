"""GPU kernels for paged LLM attention: plan a batch once, then run it for each layer."""

from mqa_kernels.attention.attend import attend
from mqa_kernels.attention.cache import KVCache
from mqa_kernels.attention.plan import AttentionKernel, AttentionPlan, plan_attention
from mqa_kernels.attention.reference import reference_attention
from mqa_kernels.attention.scoring import Scoring
from mqa_kernels.attention.write import write_kv
from mqa_kernels.backends import backends_for
from mqa_kernels.device import Backend, Device
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.index_layout import IndexLayout
from mqa_kernels.formats.kv_layout import KVLayout
from mqa_kernels.formats.latent_layout import LatentLayout
from mqa_kernels.indexer.cache import IndexCache, reorder_blocks
from mqa_kernels.indexer.logits import mqa_logits
from mqa_kernels.indexer.plan import LogitsPlan, legacy_split_kv, plan_logits
from mqa_kernels.indexer.reference import reference_logits, reference_top_k
from mqa_kernels.indexer.segments import MAX_K, Selection
from mqa_kernels.indexer.select import SelectPlan, plan_select, select
from mqa_kernels.indexer.top_k import top_k
from mqa_kernels.indexer.write import quantize_queries, write_index_keys
from mqa_kernels.latent.cache import LatentCache
from mqa_kernels.latent.compress import compress
from mqa_kernels.latent.compressor import CompressorState
from mqa_kernels.latent.dense import attend_latent
from mqa_kernels.latent.key_list import KeyList
from mqa_kernels.latent.plan import LatentPlan, SparsePlan, plan_latent, plan_sparse
from mqa_kernels.latent.reference import reference_latent
from mqa_kernels.latent.rotate import rotate
from mqa_kernels.latent.rotation import RMSNorm, Rotation
from mqa_kernels.latent.scoring import LatentScoring
from mqa_kernels.latent.sparse import attend_sparse
from mqa_kernels.latent.write import write_latent
from mqa_kernels.latent.write_reference import reference_compress, reference_rotate
from mqa_kernels.launch import compile_count
from mqa_kernels.planning.device_rows import DeviceRows
from mqa_kernels.planning.rows import MAX_CONTEXT, Rows
from mqa_kernels.planning.schedule import MAX_SPLIT_KV, Schedule
from mqa_kernels.planning.slots import DeviceSlots, Slots
from mqa_kernels.softmax.results import Attention

__all__ = [
    "MAX_CONTEXT",
    "MAX_K",
    "MAX_SPLIT_KV",
    "Attention",
    "AttentionKernel",
    "AttentionPlan",
    "Backend",
    "CompressorState",
    "Device",
    "DeviceRows",
    "DeviceSlots",
    "IndexCache",
    "IndexLayout",
    "InvalidArgument",
    "KVCache",
    "KVLayout",
    "KeyList",
    "LatentCache",
    "LatentLayout",
    "LatentPlan",
    "LatentScoring",
    "LogitsPlan",
    "RMSNorm",
    "Rotation",
    "Rows",
    "Schedule",
    "Scoring",
    "SelectPlan",
    "Selection",
    "Slots",
    "SparsePlan",
    "attend",
    "attend_latent",
    "attend_sparse",
    "backends_for",
    "compile_count",
    "compress",
    "legacy_split_kv",
    "mqa_logits",
    "plan_attention",
    "plan_latent",
    "plan_logits",
    "plan_select",
    "plan_sparse",
    "quantize_queries",
    "reference_attention",
    "reference_compress",
    "reference_latent",
    "reference_logits",
    "reference_rotate",
    "reference_top_k",
    "reorder_blocks",
    "rotate",
    "select",
    "top_k",
    "write_index_keys",
    "write_kv",
    "write_latent",
]
