"""`pack`, `index`, `inspect`, `dump` and `bench` as plain functions."""
