"""GGUF files, as llama.cpp and Ollama load them."""
