"""Answers to where a runtime wants its activation quantizers. A target names one, or brings its own."""
