"""What a request allows next. Nothing here imports torch."""
