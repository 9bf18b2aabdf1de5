"""The jobs, composed of the stages below."""
