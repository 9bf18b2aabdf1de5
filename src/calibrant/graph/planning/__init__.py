"""From a description of the model, a recipe and statistics to a plan. Nothing here edits a graph."""
