"""The policy: its model, and how it is loaded and matched."""
