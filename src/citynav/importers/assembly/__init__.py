"""From the shots of recordings to a city. `assemble` runs these stages, in this order.

1. `sequences`: the usable shots, split into stretches with no pause and no jump.
2. `teaching`: taught paths, which correct the shots of recordings whose frames lie close together.
3. `keyframes`: places about a spacing apart along each sequence, and their decoded pictures.
4. `headings`: the headings, and the `timing` of tracks, checked against the pictures' `motion`.
5. `loop_closures`: passes of one street, moved onto each other.
6. `graph`: the nodes and their links.
7. `visits`: each node's pictures, shared out among the visits and stored.
"""
