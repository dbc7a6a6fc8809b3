"""A strategy that warns in every process."""

from kvfill.plugins import logger
from kvfill.strategies.constant import Constant


class Worried(Constant):
    name = "worried"

    def start_scheduler(self):
        logger.warning("from the scheduler")

    def start_worker(self, cache):
        super().start_worker(cache)
        logger.warning("from rank %d", cache.rank)
