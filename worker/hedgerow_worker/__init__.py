"""The Hedgerow worker: a gRPC server that holds policies, optimizer state and scenarios in memory."""
