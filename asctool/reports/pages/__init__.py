"""HTML pages. Each page embeds its images and audio, so it works offline."""
