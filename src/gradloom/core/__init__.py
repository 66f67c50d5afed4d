"""What all else stands on: errors, layouts, parameter geometry, files, and torch's private interfaces."""
