"""From a step's plan, through the strategy, to the writer."""
