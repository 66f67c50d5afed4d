"""Hugging Face models: loading, the chunked loss and multi-token prediction."""
