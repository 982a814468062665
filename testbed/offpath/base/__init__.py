"""What every other package stands on: errors, processes, prerequisites, inventories and SSH."""
