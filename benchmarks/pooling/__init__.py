"""RoI pooling in all its forms, and the pasting of masks."""
