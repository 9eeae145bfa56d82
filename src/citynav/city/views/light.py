"""Exposure and white balance that differ from a city's own."""

import numpy as np


def tone_curves(count: int, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Uint8 `[count, 3, 256]`: at strength 1, exposure within 30%, gamma 20%, each colour 8%."""

    def factor(most: float, channels: int = 1) -> np.ndarray:
        return (1 + most) ** (strength * rng.uniform(-1, 1, (count, channels, 1)))

    curves = np.linspace(0, 1, 256) ** factor(0.2) * factor(0.3) * factor(0.08, 3)
    return np.rint(255 * curves.clip(max=1)).astype(np.uint8)
