"""Settings, and the tables of methods and tasks."""
