"""The memory of tensors: layouts, shards, snapshots, and reading into them."""
