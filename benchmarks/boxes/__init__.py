"""Box overlaps, coding, matching and anchors."""
