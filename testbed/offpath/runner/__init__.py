"""Finds experiments, runs them into a run directory, and feeds the dashboard."""
