"""Sources joined, selected and given their meaning: image, target and classes."""
