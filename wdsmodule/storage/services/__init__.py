"""One file for each way to reach data: a disk, HTTP, the Hub, fsspec and a command."""
