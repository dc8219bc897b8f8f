"""Model training: from a labeled feature store to trained networks."""
