"""What a measurement fills the cache with, from the user's choice to a recording."""
