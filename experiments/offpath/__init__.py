"""What no paper measured. These have checks of our own and no claims, so they are not scored."""
