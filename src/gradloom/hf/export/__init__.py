"""From trained weights to a Hugging Face folder."""
