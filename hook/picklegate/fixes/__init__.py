"""Suggesting a fix for each finding, and applying the conversions among them."""
