"""Rewrite a checkpoint as safetensors and JSON, from the inert values that the reader builds."""
