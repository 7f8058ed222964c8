"""Parquet and Arrow files that hold their images, as the `datasets` library writes them."""
