"""Labels, recordings, splits, and checks for data leakage and confounds."""
