"""The Debian flavour of the images."""
