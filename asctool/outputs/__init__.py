"""Output locking, receipts, the journal and the resume policy."""
