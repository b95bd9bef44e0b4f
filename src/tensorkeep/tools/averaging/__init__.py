"""Average the weights of several checkpoints."""
