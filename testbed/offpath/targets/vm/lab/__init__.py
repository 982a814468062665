"""The virtual lab: two servers and their arm64 DPUs, which boot our Debian images and stay up.

To every other command it is an inventory like any other.
"""
