"""What runs: the model or its twin, with its weights and its tokens."""
