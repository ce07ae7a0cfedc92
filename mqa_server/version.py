"""The one place that states the server's version."""

VERSION = "0.1.0"
