"""Provisions the machines of an inventory over SSH."""
