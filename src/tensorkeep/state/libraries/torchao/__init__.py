"""torchao's `CPUOffloadOptimizer`, which trains copies of the weights on the host."""
