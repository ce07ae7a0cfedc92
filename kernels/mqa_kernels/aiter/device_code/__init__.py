"""The Triton kernels that translate AITER's arguments."""
