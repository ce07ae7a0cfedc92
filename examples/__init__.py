"""Programs that use the service. See docs/examples.md."""
