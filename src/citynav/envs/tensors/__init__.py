"""The world and the courier as tensor code, which runs on any device and never waits for it."""
