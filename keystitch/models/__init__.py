"""Model folders, the registry, and the networks and vocabularies in them."""
