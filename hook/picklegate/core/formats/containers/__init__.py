"""The archives, compressed streams and array files that can hold pickles."""
