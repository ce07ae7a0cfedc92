"""The copy kernels in Triton."""
