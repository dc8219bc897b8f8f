"""Planning of the models to train: their clips, bands, classes and provenance."""
