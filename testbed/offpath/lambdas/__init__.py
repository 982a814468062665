"""Building lambdas, and the `offpath lambda` commands."""
