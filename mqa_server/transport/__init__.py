"""gRPC, lanes and access control. No protobuf message goes further than this package."""
