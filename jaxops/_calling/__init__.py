"""Helpers for the public ops: argument handling, and the way from there to the primitives."""
