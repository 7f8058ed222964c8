"""Where a process stands among the ranks and in its run, and how the ranks make sure that they agree."""
