"""The sparse indexer: its kernel's own pages inside a packed block, and keys that do not tie."""

import json

import pytest
import torch

from kvfill.cli.main import main
from kvfill.errors import KVFillError
from kvfill.plugins import Layer
from tests.support import formats, readers
from tests.support import groups as kv
from tests.support.modules import Module, backend, customized
from tests.support.plugins import pattern
from tests.support.recorder import Recorder
from tests.support.recordings import rewrite_as_format_1
from tests.support.rig import POISON, Rig
from tests.support.tokens import prompt_of

BLOCK, KERNEL_BLOCK, PROMPT = 1024, 256, prompt_of(2049)
INDEXER = 1
# As DeepSeek V4's: a key for four tokens, so 64 in a kernel's page, and a block padded to 576.
# vLLM 0.35 spreads the padding over the kernel's pages, and older ones put it after the last.
DENSE = {"block_stride_alignment": 64 * 132}
PADDED = {"alignment": 576, "block_stride_alignment": 64 * 132 + 48 * kv.GROUPS_NAME_MANAGERS}


def packed(strategy, size=132, **spec):
    sizes = {"block_size": BLOCK, "tokens_per_state": 4}
    kernels = backend("SPARSE_MLA"), backend("DEEPSEEK_V4_INDEXER", KERNEL_BLOCK)
    latent = formats.deepseek_v4(584, **sizes).specs[0]
    keys = customized(formats.indexer(size, **sizes, **spec).specs[0], kernels[1])
    modules = [Module(kernel) for kernel in kernels * 2]
    group = kv.GroupDef("FullAttention", [latent, keys] * 2, modules=modules)
    options = {"cache_dtype": "fp8_ds_mla", "layout": "BLHNC", "num_blocks": 6}
    if strategy == "prefill":
        return Recorder([group], **options)
    return Rig([group], {"strategy": strategy}, **options)


def kernel_pages(rig, request):
    """The indexer's cache and block table, as vLLM hands them to its kernel."""
    mapping = rig.attention_groups[0][INDEXER]
    table = mapping.map_to_kernel_block_table(torch.tensor([rig.table(request)[:2]]).int())
    cache = rig.groups[0].modules[INDEXER].kv_cache
    assert (cache.shape[1], table.shape[1]) == (64, 8)
    return cache.unsqueeze(1), table[0].tolist()


@pytest.mark.parametrize("strategy", ["Patterned", "PatternedBank"])
@pytest.mark.parametrize(
    ("name", "size", "spec"),
    [
        ("indexer", 132, DENSE),
        ("indexer", 132, PADDED),
        formats.case("indexer_fp4", 68, {"block_stride_alignment": 64 * 68}),
    ],
)
def test_in_a_packed_block_each_kernel_page_has_its_own_scales(name, size, spec, strategy):
    rig = packed(f"tests.support.plugins:{strategy}", size, **spec)
    request = rig.add(PROMPT)
    rig.step()
    keys = formats.FORMATS[name].read(*kernel_pages(rig, request)).view(2, 256, 1, 128)
    page = pattern(Layer(name="", kind="indexer", shape=(256, 1, 128), dtype=torch.float32))
    expected = torch.stack([page, 2 * page])
    limit = formats.FORMATS[name].error * expected.abs().amax(-1, keepdim=True)
    assert ((keys - expected).abs() <= limit).all()
    written = int((rig.memory() != POISON).sum())
    assert 0.99 < written / (2 * 2 * 256 * (584 + size)) <= 1, "padding or other blocks changed"


@pytest.mark.parametrize("spec", [DENSE, PADDED])
def test_random_keys_in_a_packed_block_are_normal(spec, log):
    rig = packed("random", **spec)
    request = rig.add(PROMPT)
    rig.step()
    keys = readers.indexer(*kernel_pages(rig, request))
    assert (keys.abs().max() < 6, keys.std()) == (True, pytest.approx(1, abs=0.05))
    table = next(line for line in log if "KV groups" in line)
    assert "0 indexer 2 1024 256 float8_e4m3fn (indexer) random" in " ".join(table.split())


def record_keys(spec, folder):
    """Records a prefill whose kernel writes keys of 0.5 to 4, and returns those keys."""
    recorder = packed("prefill", **spec)

    def forward(request, start, stop):
        cache, table = kernel_pages(recorder.rig, request)
        scales = torch.tensor([0.25, 2.0]).repeat(32).view(torch.uint8)
        data = torch.full((64 * 128,), 2.0).to(readers.FP8).view(torch.uint8)
        cache[table] = torch.cat([data, scales]).view(1, 1, 64, 132)
        recorder.keys = readers.indexer(cache, table)

    recorder.record(PROMPT, folder, forward)
    return recorder.keys


def replayed_keys(spec, folder):
    rig = packed({"name": "replay", "path": str(folder)}, **spec)
    request = rig.add(PROMPT)
    rig.step()
    return readers.indexer(*kernel_pages(rig, request))


@pytest.mark.parametrize("spec", [DENSE, PADDED])
def test_a_recording_holds_whole_kernel_pages_and_inspect_reads_them(spec, tmp_path, capsys):
    keys = record_keys(spec, tmp_path)
    assert torch.equal(replayed_keys(spec, tmp_path), keys)
    capsys.readouterr()
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    layer = json.loads(capsys.readouterr().out)["layers"][INDEXER]
    assert layer["kernel_block_size"] == KERNEL_BLOCK
    assert [layer["statistics"][key] for key in ("min", "mean", "max")] == [0.5, 2.25, 4]


def test_format_1_of_a_packed_block_replays_unless_it_missed_bytes(tmp_path):
    as_one_page = {"kernel_block_size": BLOCK}
    keys = record_keys(DENSE, tmp_path / "dense")
    rewrite_as_format_1(tmp_path / "dense", as_one_page)
    assert torch.equal(replayed_keys(DENSE, tmp_path / "dense"), keys)
    if kv.GROUPS_NAME_MANAGERS:
        record_keys(PADDED, tmp_path / "padded")
        rewrite_as_format_1(tmp_path / "padded", as_one_page)
        with pytest.raises(KVFillError, match="kernel_block_size is 1024 in the recording and 256"):
            replayed_keys(PADDED, tmp_path / "padded")


def beside_its_latent(strategy, indexer):
    latent = kv.mla_spec(head_size=16, block_size=64)
    keys = kv.mla_spec(**indexer, block_size=64, cache_role="indexer")
    group = kv.GroupDef("FullAttention", [latent, keys])
    return Rig([group], {"strategy": strategy}, layout="BLHNC", num_blocks=2060)


INDEXERS = {
    "fp8": ({"head_size": 132, "dtype": torch.uint8}, readers.indexer),
    "bfloat16": ({"head_size": 128}, readers.elements(torch.bfloat16)),
}


@pytest.mark.parametrize("name", INDEXERS)
@pytest.mark.parametrize(
    ("strategy", "warnings"),
    [("constant", 1), ({"name": "random", "std": 0.0}, 1), ("none", 1), ("random", 0)],
)
def test_keys_that_tie_are_warned_of_with_the_better_strategy(strategy, warnings, name, log):
    beside_its_latent(strategy, INDEXERS[name][0])
    assert sum("scores tie" in line and "Use strategy 'random'" in line for line in log) == warnings


@pytest.mark.parametrize("name", INDEXERS)
def test_random_keys_are_distinct_over_128k_tokens_and_differ_by_prompt(name):
    indexer, read = INDEXERS[name]
    rig = beside_its_latent("random", indexer)
    long, short = rig.add(131_073), rig.add(65)
    rig.step()
    keys = read(rig.layers()[INDEXER], rig.table(long)[:2048]).flatten(0, 2)
    # Equal keys have equal sums, so this can only undercount.
    sums = keys.double() @ torch.linspace(1, 2, 128).double().sqrt()
    assert len(sums.unique()) == 131_072
    other = read(rig.layers()[INDEXER], rig.table(short)[:1]).flatten(0, 2)
    assert not torch.equal(other, keys[:64])
