"""The instruction games: routes, their directions, their files, and the rules."""
