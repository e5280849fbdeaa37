"""A checkpoint as a safetensors file and a JSON file, and the way back."""
