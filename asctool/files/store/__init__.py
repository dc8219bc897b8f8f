"""The feature store: an index and NPZ shards."""
