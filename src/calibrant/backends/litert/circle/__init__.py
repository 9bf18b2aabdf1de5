"""What sets Circle apart from LiteRT, whose schema it extends."""
