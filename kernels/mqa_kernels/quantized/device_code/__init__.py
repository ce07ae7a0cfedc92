"""The scatter kernel in Triton."""
