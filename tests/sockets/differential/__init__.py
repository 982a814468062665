"""Scenarios of socket calls, and the puppets that act them out. See test_socket_differential.py."""
