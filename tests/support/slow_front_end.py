"""For `vllm serve --middleware`: a front end that needs long for each chunk, on any machine."""

import os
import time
from pathlib import Path

FILE_VARIABLE = "SLOW_FRONT_END_FILE"


class Middleware:
    """The file holds the seconds that each chunk of a new request will take."""

    def __init__(self, app):
        self._app = app

    async def __call__(self, scope, receive, send):
        seconds = float(Path(os.environ[FILE_VARIABLE]).read_text())

        async def slowly(message):
            time.sleep(seconds)  # As computing does, it holds up every other stream.
            await send(message)

        await self._app(scope, receive, slowly if seconds else send)
