"""Search by example in a store of embeddings."""
