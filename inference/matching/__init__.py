"""The matcher that every search enforces a request with, and the preferences beside it. Nothing here imports torch."""
