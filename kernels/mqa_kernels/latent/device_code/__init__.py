"""Triton and Gluon kernels of latent attention."""
