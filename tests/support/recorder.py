"""Records on the rig, with a function in place of the forward pass."""

from kvfill.core.recording.folder import RecordingFolder
from kvfill.core.recording.page_file import prompt_id, token_bytes
from tests.support.rig import Rig


class Recorder:
    def __init__(self, groups=None, **options):
        own_engine = {"connector": "OwnEngineConnector", "module": "kvfill.core.vllm.own_engine"}
        self.rig = Rig(groups, {"strategy": "prefill"}, **own_engine, **options)
        self.rig.scheduler.connector.recording.is_saving = True

    def record(self, prompt, path, forward):
        """`forward(request, start, stop)` writes each chunk's KV."""
        rig, worker = self.rig, self.rig.worker.recording_worker
        with RecordingFolder(path) as folder:
            identity, layers = worker.describe()
            folder.begin({}, identity, [layers])
            worker.begin(folder.staging, folder.ranks, prompt)
            request = rig.add(prompt[:-1], max_tokens=1)
            while (start := request.num_computed_tokens) < len(prompt) - 1:
                output = rig.start_step()
                forward(request, start, request.num_computed_tokens)
                rig.finish_step(output)
            folder.add(prompt_id(token_bytes(prompt)), len(prompt), [worker.finish()])
