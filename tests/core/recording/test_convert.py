"""`kvfill convert` on recordings of noise. Engine tests replay what it makes."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfill.cli.main import main
from kvfill.core.cache.codec import Codec
from kvfill.core.cache.numbers import E4M3, FP4
from kvfill.core.recording import convert
from kvfill.core.recording.manifest import StoredLayer
from kvfill.core.recording.reader import RecordingReader
from kvfill.plugins import Recording
from tests.support.recordings import layer_record, rewrite_as_format_1, write_recording

PROMPTS = [list(range(101)), list(range(5, 22))]
CODECS = {
    "plain": Codec("plain", torch.bfloat16, 8, 4),
    "keys_transposed": Codec("keys_transposed", torch.float32, 8, 8),
    "per_token_head": Codec("per_token_head", torch.int8, 16, 16),
    **{
        name: Codec(name, FP4, 64, 64)
        for name in ("nvfp4", "nvfp4_by_token", "nvfp4_swizzled", "nvfp4_by_head")
    },
}


def layer(codec=CODECS["plain"], heads=4, tokens=16, **fields):
    slots = 2 if codec.format.startswith("nvfp4") else 1
    fields = {"kind": "attention", "kernel_block_size": tokens, "tokens_per_page": tokens} | fields
    page_shape = [heads * slots, tokens, sum(codec.record_bytes) // slots]
    shape = [tokens, heads, codec.channels]
    return StoredLayer.of(codec, shape=shape, page_shape=page_shape, **fields).model_dump()


def converted(source, out, tp=None, block=None):
    convert.Conversion(RecordingReader(source), tp, block).write(out)
    return out


def assert_same_values(one, other):
    one, other = Recording(one), Recording(other)
    assert list(one.prompts) == list(other.prompts)
    for index in range(len(one.prompts)):
        for name in (layer.name for layer in one.layers):
            values = one.values(index, name), other.values(index, name)
            torch.testing.assert_close(*values, rtol=0, atol=0, equal_nan=True)


@settings(max_examples=60)
@given(
    codec=st.sampled_from(list(CODECS.values())),
    ranks=st.sampled_from([1, 2, 4]),
    tp=st.sampled_from([1, 2, 4, 8]),
    block=st.sampled_from([4, 16, 24, 64]),
    window=st.sampled_from([None, 20, 50]),
    chunk_bytes=st.sampled_from([1, 1 << 20]),
)
def test_every_value_survives_there_and_back(
    codec, ranks, tp, block, window, chunk_bytes, tmp_path_factory, monkeypatch
):
    monkeypatch.setattr(convert, "CHUNK_BYTES", chunk_bytes)
    folder, layers = (
        tmp_path_factory.mktemp("convert"),
        {"a": layer(codec, 4 // ranks, final_window=window)},
    )
    source = write_recording(folder / "source", PROMPTS, [layers] * ranks)
    there = converted(source, folder / "there", tp, block)
    manifest = RecordingReader(there).manifest
    assert [rank["a"].shape[:2] for rank in manifest.ranks] == [[block, max(1, 4 // tp)]] * tp
    assert Recording(there).values(0, "a").shape == (window or 100, 4, codec.channels)
    assert_same_values(source, there)
    assert_same_values(source, converted(there, folder / "back", ranks, 16))


def test_heads_go_to_the_ranks_that_vllm_gives_them(tmp_path):
    source = write_recording(tmp_path / "source", PROMPTS, [{"a": layer(heads=2)}])
    whole = RecordingReader(source).open_rank(0, True)[0].pages("a")
    files = RecordingReader(converted(source, tmp_path / "out", tp=4))
    holders = [files.manifest.holder_of(rank, "a") for rank in range(4)]
    assert holders == [0, 0, 2, 2]
    for head, rank in enumerate([0, 2]):
        assert torch.equal(files.open_rank(rank, True)[0].pages("a"), whole[:, head : head + 1])


def test_each_pipeline_stage_is_split_by_itself(tmp_path):
    stages = [{"first": layer()}, {"second": layer()}]
    sizes = {"tensor_parallel_size": 1, "pipeline_parallel_size": 2}
    source = write_recording(tmp_path / "source", PROMPTS, stages, sizes)
    out = converted(source, tmp_path / "out", tp=2)
    names = [list(rank) for rank in RecordingReader(out).manifest.ranks]
    assert names == [["first"], ["first"], ["second"], ["second"]]
    assert_same_values(source, out)


@pytest.mark.parametrize("version", [1, 2])
def test_a_replicated_layer_needs_no_codec_and_is_stored_once(version, tmp_path):
    source = write_recording(tmp_path / "source", PROMPTS, [{"a": layer_record()}])
    if version == 1:
        rewrite_as_format_1(source, {})
    files = RecordingReader(converted(source, tmp_path / "out", tp=8))
    assert files.manifest.version == version
    expected = RecordingReader(source).open_rank(0, True)[0].pages("a")
    pages = files.open_rank(files.manifest.holder_of(7, "a"), True)[0].pages("a")
    assert torch.equal(pages, expected)
    assert len(list(files.folder.glob("pages/*"))) <= 2 * len(PROMPTS)


def test_a_state_stays_as_it_is_when_the_block_size_changes(tmp_path):
    layers = {"a": layer(heads=2), "state": layer_record(10, None)}
    source = write_recording(tmp_path / "source", PROMPTS, [layers] * 2)
    out = converted(source, tmp_path / "out", block=32)
    for rank in (0, 1):
        states = [
            RecordingReader(each).open_rank(rank, True)[0].pages("state") for each in (source, out)
        ]
        assert torch.equal(*states)


INDEXER = Codec("indexer", E4M3, 128)


@pytest.mark.parametrize(
    ("layers", "identity", "flags", "message"),
    [
        ({"s": layer_record(10, None)}, {}, "-tp 2", "s is a recurrent state"),
        ({"a": layer(heads=3)}, {}, "-tp 2", "the 3 KV heads of a do not divide among 2 ranks"),
        (
            {"a": layer(cpu_isa="amx")},
            {},
            "-tp 2",
            "a are ordered in a way that only its backend (amx)",
        ),
        ({"a": layer(keeps_order=False)}, {}, "--kernel-block-size 32", "a are ordered in a way"),
        (
            {"a": layer(Codec("opaque", torch.uint8, 9))},
            {},
            "--kernel-block-size 32",
            "a are packed",
        ),
        (
            {"a": layer(), "b": layer(tokens=8)},
            {},
            "--kernel-block-size 32",
            "several sizes (8, 16)",
        ),
        ({"a": layer(INDEXER, 1, kernel_pages=2)}, {}, "--kernel-block-size 32", "of its own"),
        ({"a": layer(CODECS["nvfp4_swizzled"])}, {}, "--kernel-block-size 6", "pages of 6 tokens"),
        (
            {"a": layer()},
            {"decode_context_parallel_size": 2},
            "-tp 2",
            "decode_context_parallel_size",
        ),
        ({"a": layer()}, {}, "", "give --tensor-parallel-size"),
        ({"a": layer()}, {}, "-tp 1m", "at most 1024 ranks"),
        ({"a": layer()}, {}, "--kernel-block-size 1m", "at most 65536 tokens"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(
    layers, identity, flags, message, tmp_path, capsys
):
    source = write_recording(tmp_path / "source", PROMPTS, [layers], identity)
    assert main(["convert", str(source), "--out", str(tmp_path / "out"), *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_command_finishes_a_folder_and_passes_on_no_damage(tmp_path, capsys):
    source = write_recording(tmp_path / "source", PROMPTS, [{"a": layer()}])
    command = ["convert", str(source), "--out", str(tmp_path / "out"), "-tp", "2"]
    path = source / RecordingReader(source).manifest.prompts[1].files[0].path
    whole = path.read_bytes()
    path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    assert main(command) == 1
    assert f"{path.name} fails its checksum" in capsys.readouterr().err
    assert len(Recording(tmp_path / "out").prompts) == 1
    path.write_bytes(whole)
    assert main(command) == 0
    assert_same_values(source, tmp_path / "out")
    assert main([*command[:2], "--out", str(source), "-tp", "2"]) == 1
    assert "into itself" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor-parallel-size": 1, "block-size": 32, "dtype": "auto"}, None),
        ({"tensor-parallel-size": 2}, "--out {0}-converted --tensor-parallel-size 2"),
        ({"block_size": 8}, "do not fit blocks of 8. To convert it: kvfill convert {0} "),
        ({"tensor-parallel-size": 3}, "Record it again: kvfill cannot convert"),
        ({"dtype": "half"}, "dtype is 'bfloat16' in the recording and 'float16' here"),
    ],
)
def test_check_finds_a_mismatch_before_any_engine(settings, message, tmp_path, capsys):
    folder = write_recording(
        tmp_path / "recording", PROMPTS, [{"a": layer()}], {"dtype": "bfloat16"}
    )
    transfer = {"kv_connector": "KVFillConnector", "kv_role": "kv_both"}
    transfer["kv_connector_extra_config"] = {"strategy": {"name": "replay", "path": str(folder)}}
    command = ["check", json.dumps(settings | {"kv-transfer-config": transfer})]
    assert main(command) == (1 if message else 0)
    assert (message or "").format(folder) in capsys.readouterr().err
    next(folder.glob("pages/*")).unlink()
    assert main(command) == 1
    assert "the file of rank 0 is missing" in capsys.readouterr().err
