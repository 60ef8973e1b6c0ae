"""The measurements behind the figures in the README and the manual. Run `python -m benchmarks --help`."""
