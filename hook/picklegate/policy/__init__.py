"""The policy: its model, and how it is loaded, matched, compared and edited."""
