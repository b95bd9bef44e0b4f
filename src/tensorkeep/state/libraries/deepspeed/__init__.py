"""A DeepSpeed engine as a live object. Nothing here imports DeepSpeed."""
