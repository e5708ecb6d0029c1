"""Deformable attention in transformers, Ultralytics, rfdetr and the research repositories."""
