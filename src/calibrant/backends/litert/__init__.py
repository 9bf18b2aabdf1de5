"""LiteRT's .tflite files, and formats whose FlatBuffers schema derives from theirs."""
