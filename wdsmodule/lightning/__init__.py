"""The four DataModules and the Trainer glue; the only importer of Lightning."""
