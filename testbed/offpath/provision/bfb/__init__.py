"""BlueField boot streams (BFBs). Packing and inspecting need only the standard library."""
