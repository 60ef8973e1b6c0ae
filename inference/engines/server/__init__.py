"""Generating through a user's own OpenAI-compatible server. No torch."""
