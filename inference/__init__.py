"""Search, the decoding methods and the bulk job."""
