"""The one writer of `pack` and SampleWriter: what it stores, and how a killed run goes on. It knows no Lightning."""
