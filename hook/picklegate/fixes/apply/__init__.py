"""`fix --convert`: putting conversions in the place of pickles, and keeping the originals."""
