"""Label files: reading each format, finding the image that it means, and checking its boxes against it."""
