"""The gRPC service: protobuf in, protobuf out."""
