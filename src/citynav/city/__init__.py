"""Street graphs, their panoramas, and the views cut from them."""
