"""Triton code for the softmax."""
