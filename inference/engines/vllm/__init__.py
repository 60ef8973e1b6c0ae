"""Local weights in vLLM, which is imported only when its engine starts."""
