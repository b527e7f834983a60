"""Post-processing of half maps: mask, resolution, sharpening, local and directional FSC."""
