"""`pack`, `index`, `inspect`, `dump`, `bench` and `cache` as plain functions."""
