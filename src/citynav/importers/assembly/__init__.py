"""From the shots of recordings to a street graph, its panoramas and its visits."""
