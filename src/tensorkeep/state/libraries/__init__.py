"""What a save and a restore must know of DDP, torchmetrics, torchao and DeepSpeed. `registry.py` plugs these in."""
