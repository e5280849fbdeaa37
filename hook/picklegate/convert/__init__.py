"""Rewrite a checkpoint in a form that runs no code, from the inert values the reader builds."""
