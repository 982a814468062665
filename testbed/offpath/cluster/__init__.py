"""The machines of an inventory: what they are, how to reach them and how to provision them."""
