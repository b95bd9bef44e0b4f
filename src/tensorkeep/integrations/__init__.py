"""Lightning, Transformers and Accelerate. Each module needs its framework."""
