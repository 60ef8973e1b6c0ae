"""Chaining the stages: one run, rounds of retraining, schedules and submitted jobs."""
