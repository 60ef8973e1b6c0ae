"""The command line. Heavy libraries are imported inside each command, to keep `--help` quick."""
