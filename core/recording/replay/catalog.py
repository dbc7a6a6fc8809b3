"""The scheduler's side of a recording: finds prompts in it, and watches their files."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from kvfill.core.recording.errors import RecordingChangedError
from kvfill.core.recording.reader import RecordingReader
from kvfill.core.recording.replay.endings import EndingIndex
from kvfill.core.recording.replay.index import PromptIndex
from kvfill.core.recording.replay.stitching import Stitching
from kvfill.core.recording.replay.watch import WatchedFile
from kvfill.log import logger


class Catalog:
    def __init__(
        self, recording: RecordingReader, stitching: Stitching | None, tiles: bool
    ) -> None:
        """Index the prompts, and note what each file that this machine has is like now."""
        self._recording, manifest = recording, recording.manifest
        self._watched: list[list[WatchedFile]] = [[] for _ in manifest.prompts]
        for prompt, watched in zip(manifest.prompts, self._watched, strict=True):
            for path in dict.fromkeys(file.path for file in prompt.files):
                with suppress(FileNotFoundError):  # A node needs only the files of its own ranks.
                    watched.append(WatchedFile(recording.folder / path))
        span = max(layer.tokens_per_page or 1 for rank in manifest.ranks for layer in rank.values())
        self.prefixes = PromptIndex(self._prompts(), span)
        self.endings = EndingIndex(stitching, self._prompts()) if stitching else None
        if stitching:
            self._warn_of_unrotated_layers()
        self._tileable = [i for i, prompt in enumerate(manifest.prompts) if prompt.tokens > span]
        if not self._tileable:
            self._tileable = list(range(len(manifest.prompts)))
            if tiles:
                logger.warning("no recorded prompt fills a page, so tiled pages are partly zeros.")

    def tile_for(self, prompt_hash: int) -> int:
        return self._tileable[prompt_hash % len(self._tileable)]

    @contextmanager
    def hold(self, index: int) -> Iterator[None]:
        """Raises unless the prompt's files are as they were, and keeps them so meanwhile."""
        with ExitStack() as stack:
            try:
                for file in self._watched[index]:
                    stack.enter_context(file.held())
            except RecordingChangedError:  # Later requests are tiled from the others.
                self._tileable = [other for other in self._tileable if other != index] or [index]
                raise
            yield

    def _prompts(self) -> Iterator[tuple[bytes, bool]]:
        manifest = self._recording.manifest
        return ((self._recording.tokens(each), manifest.can_cut(each)) for each in manifest.prompts)

    def _warn_of_unrotated_layers(self) -> None:
        manifest = self._recording.manifest
        layers = {n for rank in manifest.ranks for n, one in rank.items() if one.tokens_per_page}
        if unknown := sorted(layers - manifest.rotary_rules.keys()):
            if manifest.rotary is None:
                why = "it is older than rotary rules. Record it again, in a new folder"
            else:
                why = f"no known rotary rule explains the keys of {unknown[0]}"
            logger.warning(
                "stitched KV is copied unrotated in %d of %d attention layers, which makes it "
                "less like a real prefill's. The recording in %s cannot place them: %s.",
                len(unknown),
                len(layers),
                self._recording.folder,
                why,
            )
