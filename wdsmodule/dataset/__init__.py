"""From the arguments to each split's data: sources that are joined, given a schema, labelled and selected."""
