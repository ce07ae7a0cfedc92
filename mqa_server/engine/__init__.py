"""Runs jobs on the device. It knows nothing of requests, or of any one family."""
