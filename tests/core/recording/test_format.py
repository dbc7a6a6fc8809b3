import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfill.core.recording import manifest as manifests
from kvfill.core.recording.errors import RecordingError
from kvfill.core.recording.folder import RecordingFolder
from kvfill.core.recording.page_file import token_bytes
from kvfill.core.recording.reader import RecordingReader
from kvfill.core.recording.replay.index import PromptIndex
from tests.support import recordings
from tests.support.recordings import layer_record, noise, write_recording

PROMPTS = [list(range(40)), list(range(5, 22))]
LAYERS = {"attention": layer_record(), "state": layer_record(10, None)}


@pytest.fixture
def folder(tmp_path):
    return write_recording(tmp_path / "recording", PROMPTS, [LAYERS, LAYERS])


def open_whole(folder, verify=True):
    recording = RecordingReader(folder)
    for rank in range(len(recording.manifest.ranks)):
        recording.open_rank(rank, verify)
    return [recording.tokens(prompt) for prompt in recording.manifest.prompts]


def page_files(folder, rank="*"):
    return sorted(folder.glob(f"pages/*.rank{rank}.safetensors"))


def edit_manifest(folder, edit):
    content = json.loads((folder / "manifest.json").read_text())
    edit(content)
    (folder / "manifest.json").write_text(json.dumps(content))


def test_the_safetensors_library_reads_what_was_written(folder):
    manifest = RecordingReader(folder).manifest
    for prompt, entry in zip(PROMPTS, manifest.prompts, strict=True):
        for rank, file in enumerate(entry.files):
            tensors = safetensors.torch.load_file(folder / file.path)
            assert tensors.pop("prompt_token_ids").tolist() == prompt
            assert tensors.keys() == LAYERS.keys()
            for name, pages in tensors.items():
                assert torch.equal(pages, noise(prompt, rank, name, manifest.ranks[rank][name]))


@settings(max_examples=300)
@given(data=st.data())
def test_any_flipped_bit_is_refused(folder, data):
    path = data.draw(st.sampled_from([folder / "manifest.json"] * 4 + page_files(folder)))
    whole = path.read_bytes()
    damaged = bytearray(whole)
    damaged[data.draw(st.integers(0, len(whole) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(damaged)
    try:
        with pytest.raises(RecordingError, match=path.name):
            open_whole(folder)
    finally:
        path.write_bytes(whole)


def flip_last_byte(folder):
    path = page_files(folder)[0]
    whole = path.read_bytes()
    path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))


def link_outside(folder):
    path = page_files(folder)[0]
    path.symlink_to(path.rename(folder.parent / "elsewhere"))


def point_at(path):
    return lambda folder: edit_manifest(
        folder, lambda m: m["prompts"][0]["files"][0].update(path=path)
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_last_byte, "fails its checksum: its bytes"),
        (lambda folder: os.truncate(page_files(folder)[0], 100), "is cut short: it has 100 bytes"),
        (lambda folder: page_files(folder, 1)[0].unlink(), "the file of rank 1 is missing"),
        (
            lambda folder: edit_manifest(folder, lambda m: m["ranks"].pop()),
            "rank 1 is missing, of 2",
        ),
        (lambda folder: edit_manifest(folder, lambda m: m.update(version=3)), "version 3, newer"),
        (lambda folder: edit_manifest(folder, lambda m: m["prompts"].pop()), "damaged or edited"),
        (lambda folder: edit_manifest(folder, lambda m: m.pop("ranks")), "'ranks' is required"),
        (
            lambda folder: edit_manifest(
                folder, lambda m: m["ranks"][1]["state"].update(stored_in_rank=2)
            ),
            "rank 2 does not hold state",
        ),
        (point_at("../elsewhere"), "points outside its folder"),
        (point_at("/elsewhere"), "points outside its folder"),
        (link_outside, "a link that points outside"),
        (lambda folder: os.truncate(folder / "manifest.json", 257 << 20), "the limit is 256 MiB"),
        (lambda folder: os.truncate(folder / "manifest.json", 50), "not valid JSON"),
        (lambda folder: (folder / "manifest.json").write_text("[" * 100_000), "nested too deeply"),
        (lambda folder: (folder / "manifest.json").unlink(), "it has no manifest.json"),
    ],
)
def test_each_kind_of_damage_has_its_own_error(damage, message, folder):
    damage(folder)
    with pytest.raises(RecordingError, match=message):
        open_whole(folder)


def test_skipping_checksums_still_refuses_a_cut_file(folder):
    flip_last_byte(folder)
    assert len(open_whole(folder, verify=False)) == 2
    os.truncate(page_files(folder)[0], 100)
    with pytest.raises(RecordingError, match="cut short"):
        open_whole(folder, verify=False)


def test_a_manifest_with_a_bom_and_crlf_opens(folder):
    path = folder / "manifest.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert open_whole(folder) == list(map(token_bytes, PROMPTS))


def test_a_recording_may_have_more_files_than_a_process_may_open(tmp_path):
    write_recording(tmp_path, [[token, 1] for token in range(200)])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 50, limits[1]))
    try:
        assert len(RecordingReader(tmp_path).open_rank(0, verify=True)) == 200
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_file_larger_than_memory_can_be_mapped(tmp_path):
    from kvfill.core.recording.mapping import map_file

    size = 4 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with (tmp_path / "sparse").open("wb") as file:
        file.seek(size - 1)
        file.write(b"\7")
    assert map_file(tmp_path / "sparse")[size - 1] == 7


def test_a_second_writer_is_refused(folder):
    with RecordingFolder(folder), pytest.raises(RecordingError, match="another process"):
        write_recording(folder, [[1, 2, 3]], [LAYERS, LAYERS])
    assert len(open_whole(folder)) == 2


def test_pages_whose_manifest_is_gone_are_not_deleted(folder):
    (folder / "manifest.json").unlink()
    with pytest.raises(RecordingError, match=r"no manifest\.json"):
        write_recording(folder, PROMPTS)
    assert len(page_files(folder)) == 4


def test_another_engine_cannot_add_to_a_recording(folder):
    with pytest.raises(RecordingError, match="tensor_parallel_size is 2 in the recording and 1"):
        write_recording(folder, [[1, 2, 3]], [LAYERS])


KILLED_WRITER = """
import os, pathlib, signal, sys
from tests.support import recordings
from tests.support.recordings import layer_record, write_recording

def write(folder, calls):
    def watch(event, args):
        nonlocal calls
        if event in ("open", "os.rename", "os.remove", "os.mkdir") and (calls := calls - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(watch)
    write_recording(folder, [[1] * 40, [2] * 40], [{"layer": layer_record(4096)}] * 2)
    os._exit(0)

for calls in range(1000):
    if not os.fork():
        write(pathlib.Path(sys.argv[1], str(calls)), calls)
    if not os.wait()[1]:
        break
"""


def test_a_kill_before_any_file_operation_leaves_only_whole_prompts(tmp_path):
    root = Path(__file__).parents[3]
    subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path], cwd=root, check=True)
    finished = []
    for folder in sorted(tmp_path.iterdir(), key=lambda path: int(path.name)):
        finished.append(len(open_whole(folder)) if (folder / "manifest.json").exists() else 0)
        write_recording(folder, [[3] * 40], [{"layer": layer_record(4096)}] * 2)
        assert len(open_whole(folder)) == finished[-1] + 1
        assert len(list(folder.rglob("*"))) == 2 + 2 * (finished[-1] + 1)
    assert finished == sorted(finished)
    assert set(finished) == {0, 1, 2}


def test_the_manifest_is_not_rewritten_more_than_the_data_justifies(tmp_path, monkeypatch):
    sizes, to_json = [], manifests.Manifest.to_json
    monkeypatch.setattr(
        manifests.Manifest,
        "to_json",
        lambda self: sizes.append(len(to_json(self))) or to_json(self),
    )
    write_recording(tmp_path, [[token, 1] for token in range(300)])
    assert sum(sizes) < 5 * sum(path.stat().st_size for path in page_files(tmp_path))
    assert len(open_whole(tmp_path)) == 300


TOKENS = st.lists(st.sampled_from([0, 1, 256]), min_size=2, max_size=6)


@settings(max_examples=500)
@given(st.lists(st.tuples(TOKENS, st.booleans()), max_size=8), TOKENS, st.integers(1, 3))
def test_the_index_finds_what_a_scan_would(prompts, wanted, least):
    def usable_tokens(prompt, can_cut):
        shared = max(n for n in range(len(wanted)) if n < len(prompt) and prompt[:n] == wanted[:n])
        is_worth_it = can_cut and shared >= min(least, len(wanted) - 1)
        return shared if shared == len(prompt) - 1 or is_worth_it else 0

    index = PromptIndex([(token_bytes(prompt), can_cut) for prompt, can_cut in prompts], least)
    found = index.longest_prefix(token_bytes(wanted))
    best = max((usable_tokens(*prompt) for prompt in prompts), default=0)
    assert (found.tokens if found else 0) == best
    if found:
        assert prompts[found.prompt_index][0][:-1][:best] == wanted[:best]


def test_a_folder_of_links_in_the_hubs_cache_opens(folder, tmp_path):
    repository = tmp_path / "datasets--someone--kv"
    snapshot = repository / "snapshots/0123abcd/llama"
    (repository / "blobs").mkdir(parents=True)
    (snapshot / "pages").mkdir(parents=True)
    for number, file in enumerate([folder / "manifest.json", *page_files(folder)]):
        link, blob = (
            snapshot / file.relative_to(folder),
            file.rename(repository / f"blobs/{number}"),
        )
        link.symlink_to(os.path.relpath(blob, link.parent))
    assert open_whole(snapshot) == list(map(token_bytes, PROMPTS))
    link.unlink()
    link.symlink_to(blob.rename(repository / "elsewhere"))
    with pytest.raises(RecordingError, match="a link that points outside"):
        open_whole(snapshot)


def test_ranks_that_turn_out_equal_share_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(
        recordings, "noise", lambda prompt, rank, *rest: noise(prompt, rank // 2, *rest)
    )
    write_recording(tmp_path, PROMPTS, [LAYERS] * 4)
    assert len(page_files(tmp_path)) == 2 * len(PROMPTS)
    assert open_whole(tmp_path) == list(map(token_bytes, PROMPTS))


def test_a_recording_of_format_1_keeps_all_it_had_when_it_is_added_to(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[2] / "data/format-1/recording", tmp_path / "r")
    before = json.loads((folder / "manifest.json").read_text())
    identity = before["valid_for"] | {"long_rope": False}
    write_recording(folder, [[1, 2, 3]], before["ranks"], identity)
    after = json.loads((folder / "manifest.json").read_text())
    assert (len(open_whole(folder)), len(after.pop("prompts"))) == (3, 3)
    assert (after["valid_for"], after["version"]) == (before["valid_for"], 1)  # still unchecked
