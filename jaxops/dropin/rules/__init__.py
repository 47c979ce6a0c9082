"""The rewrite rules of `accelerate`. docs/rewriting.md shows how to add one."""
