"""What client and server share: the generated stubs, and codecs for tensors and enums."""

from mqa_client.wire.service_pb2 import DESCRIPTOR

SERVICE = "mqa.v1.MqaService"
OPERATIONS = tuple(DESCRIPTOR.services_by_name["MqaService"].methods_by_name)
LARGE_MESSAGES = "mqa-large-messages"
"""The key in a stream's headers by which a server says that it knows `large_messages`."""
REQUEST_ID = "x-request-id"
"""The metadata key of a call's id. A caller may set it, and a failed call's trailers hold it."""


class WireError(ValueError):
    """A value that has no form on the wire, or a field that has no meaning."""
