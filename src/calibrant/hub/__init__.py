"""Models as Hugging Face's libraries keep them: a folder of weights or graphs, with their configs and tokenizer."""

from calibrant.hub.card import model_card
from calibrant.hub.finding import find_folder, names_folder
from calibrant.hub.folder import Layout, ModelFolder, Role
from calibrant.hub.writing import check_output_folder, write_folder

__all__ = [
    "Layout",
    "ModelFolder",
    "Role",
    "check_output_folder",
    "find_folder",
    "model_card",
    "names_folder",
    "write_folder",
]
