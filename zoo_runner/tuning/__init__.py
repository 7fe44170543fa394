"""The search for quicker tilings: of any kernel, or of a model's ops."""
