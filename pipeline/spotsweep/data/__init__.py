"""From the images as the user has them to split, memory-mapped arrays."""
