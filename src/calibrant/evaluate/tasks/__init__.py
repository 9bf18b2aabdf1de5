"""What a model's outputs mean: one file for each task, with how to recognise, decode and score it."""

from calibrant.evaluate.tasks.recognition import TASK_NAMES, recognise, task_name
from calibrant.evaluate.tasks.task import Task

__all__ = ["TASK_NAMES", "Task", "recognise", "task_name"]
