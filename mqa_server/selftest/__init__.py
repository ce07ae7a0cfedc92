"""Runs the self-test's cases in a child process, and writes its report."""
