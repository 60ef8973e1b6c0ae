"""The search core, which knows no method."""
