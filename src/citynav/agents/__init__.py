"""Networks, the baselines they are measured against, and their files."""
