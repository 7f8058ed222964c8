"""Lists of container files, local or remote, each read through an index: what tar, Parquet and Arrow share."""
