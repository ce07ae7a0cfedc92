"""Triton code that both kernel families use. Importing it needs Triton."""
