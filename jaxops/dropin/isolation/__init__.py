"""Copies the user's model for each trace, so that tracing never changes the original."""
