"""The baselines. They run on the target."""
