"""Copies between pinned host memory and the device, as kernels inside a captured graph."""
