"""What SampleWriter stores, and how a killed run is continued. It knows neither Lightning nor the loaders."""
