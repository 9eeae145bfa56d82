"""The `citynav` command. Heavy imports wait inside the commands, so that help comes at once."""
