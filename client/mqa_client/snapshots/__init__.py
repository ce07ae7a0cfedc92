"""Moves all layers of chosen blocks: to a file, from one, or to another cache."""

from mqa_client.snapshots.description import SnapshotInfo
from mqa_client.snapshots.reading import snapshot_info

__all__ = ["SnapshotInfo", "snapshot_info"]
