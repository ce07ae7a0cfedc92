"""Continuous batching over several servers, which goes on when one of them is lost."""
