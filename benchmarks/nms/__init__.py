"""NMS in all its forms, and the detector stages that end with it."""
