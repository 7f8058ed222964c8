"""Where loose files lie: on a disk, or in a zip that is read like the folder it holds."""
