"""A request, its prompt, and the check of a text against it. Nothing here imports torch."""
