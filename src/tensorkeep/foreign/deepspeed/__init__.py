"""The folder that DeepSpeed writes for one checkpoint, which it calls a tag."""
