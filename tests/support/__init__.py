"""Corpora, tiny models and file access that several tests use."""
