"""Metrics, comparisons and reports over output rows."""
