"""The doubts about opened data. Each check is a plain function of settled values, and yields what it finds."""
