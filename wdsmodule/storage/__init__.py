"""Where bytes live: URLs, the cache and atomic writes."""
