"""What the user asks for: default settings, and rules that change them for some operators."""
