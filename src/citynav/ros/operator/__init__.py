"""The operator's page: what it shows, what it may command, and its server."""
