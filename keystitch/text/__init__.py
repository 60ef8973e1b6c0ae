"""Requests, the guarantee, training pairs and relations, on plain strings."""
