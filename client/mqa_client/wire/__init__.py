"""What client and server share: the generated stubs, and codecs for tensors and enums."""

SERVICE = "mqa.v1.MqaService"


class WireError(ValueError):
    """A value that has no form on the wire, or a field that has no meaning."""
