"""What the two flows share: the walk that solves layers one group after another, and the result."""
