"""A block manager: it chooses the block ids and slots of sequences, and keeps their tables."""

from mqa_client.sequences.manager import Sequences
from mqa_client.sequences.step import SequenceStep

__all__ = ["SequenceStep", "Sequences"]
