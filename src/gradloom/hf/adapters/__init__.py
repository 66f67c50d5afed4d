"""peft adapters in files: reading a stored one, writing one, and merging one into its base weights."""
