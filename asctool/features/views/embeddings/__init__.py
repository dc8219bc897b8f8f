"""Embeddings: views in which a pretrained network converts a stretch into one vector."""
