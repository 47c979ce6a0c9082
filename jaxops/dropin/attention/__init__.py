"""Finds attention in any spelling, and runs it as loops that never store the scores."""
