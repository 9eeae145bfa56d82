"""Videos, placed by a GPX track or by the one that they embed."""
