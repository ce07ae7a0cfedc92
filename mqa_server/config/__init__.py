"""The settings, and the files that users write."""

from mqa_server.config.settings import Config

__all__ = ["Config"]
