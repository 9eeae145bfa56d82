"""An agent's weights, as they are sent and stored."""
