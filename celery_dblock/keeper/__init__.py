"""The helper process that ties a worker's leases to its living processes."""
