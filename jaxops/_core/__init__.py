"""Basics for the whole package: argument checks, static parameters, loading and settings."""
