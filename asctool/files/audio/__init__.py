"""Audio decoding and file metadata."""
