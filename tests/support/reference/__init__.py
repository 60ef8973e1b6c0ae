"""Plain implementations of the searches: one request at a time, on strings, with every candidate tried and sorted."""
