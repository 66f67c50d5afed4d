"""Reading and changing a model's modules, whatever the layout."""
