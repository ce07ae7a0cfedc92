"""The settings, and the files that users write."""
