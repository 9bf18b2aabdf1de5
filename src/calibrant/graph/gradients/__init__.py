"""Estimates how much an error in each tensor matters at the model's output, in one backward pass over the network.

For small errors the model is linear: an error e in a tensor moves the output by J e. If g is a random vector of signs,
weighted as the task weighs the outputs, then E[(g'J e)**2] is the weighted squared error at the output. One backward
pass gives g'J for every tensor at once. This is Hutchinson's estimator of the Gauss-Newton diagonal.
"""
