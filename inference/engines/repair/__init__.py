"""Write and repair: the guarantee on a model that only takes prompts, behind a server or in vLLM. No torch."""
