"""Reading of labels from tables, annotation files and directory names."""
