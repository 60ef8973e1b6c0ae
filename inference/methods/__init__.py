"""The decoding methods, a file for each, and what they share."""
