"""`offpath doctor --target`: tries on an inventory's machines what the experiments will need."""
