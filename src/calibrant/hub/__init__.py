"""Models as Hugging Face's libraries keep them: a folder of weights or graphs, with their configs and tokenizer."""

from calibrant.hub.card import model_card
from calibrant.hub.finding import find_folder, names_folder
from calibrant.hub.folder import GraphRole, Layout, ModelFolder
from calibrant.hub.writing import check_output_folder, write_folder

__all__ = [
    "GraphRole",
    "Layout",
    "ModelFolder",
    "check_output_folder",
    "find_folder",
    "model_card",
    "names_folder",
    "write_folder",
]
