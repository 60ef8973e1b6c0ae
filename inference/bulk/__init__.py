"""The bulk job: shards, retries and the Ray Data driver."""
