"""How to read a file of prompts."""

from pydantic import BaseModel


class PromptOptions(BaseModel):
    """Shared by the config of each measurement that takes prompts."""
