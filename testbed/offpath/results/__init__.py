"""Samples, and all that is made from them: estimates, verdicts, figures and the report."""
