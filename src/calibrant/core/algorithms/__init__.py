"""Arrays in, arrays out. A weight is a matrix of (outputs, inputs), whatever its layout in the model."""
