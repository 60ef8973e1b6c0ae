"""Beam jobs that turn a corpus into a prepared data set."""
