import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfill.core.cache.block_size import MultipleOf, select_kernel_block_size
from kvfill.core.cache.resolver import Group, Paging, resolve_split
from kvfill.errors import KVFillError

SIZES = st.sampled_from([1, 8, 16, 24, 32, 48, 64, 128, 256])
LISTS = st.lists(SIZES | SIZES.map(MultipleOf), min_size=1, max_size=3)


def vllm_backend(sizes):
    from vllm.v1.attention import backend

    listed = [s if isinstance(s, int) else backend.MultipleOf(s.base) for s in sizes]

    class Backend(backend.AttentionBackend):
        get_name = staticmethod(lambda: "listed")
        get_supported_kernel_block_sizes = staticmethod(lambda spec=None: listed)

    return Backend


@settings(max_examples=500)
@given(st.sampled_from([16, 48, 64, 96, 128, 528, 1024]), st.lists(LISTS, min_size=1, max_size=3))
def test_the_rule_agrees_with_vllms(manager_size, lists):
    from vllm.v1.worker.utils import select_common_block_size

    backends = {f"backend{index}": sizes for index, sizes in enumerate(lists)}
    try:
        expected = select_common_block_size(manager_size, list(map(vllm_backend, lists)))
    except ValueError:
        with pytest.raises(KVFillError):
            select_kernel_block_size(manager_size, backends)
    else:
        assert select_kernel_block_size(manager_size, backends) == expected


def test_the_error_lists_each_backends_sizes():
    with pytest.raises(KVFillError, match="a: 32, 64; b: any multiple of 16"):
        select_kernel_block_size(48, {"a": [32, 64], "b": [MultipleOf(16)]})


@pytest.mark.parametrize(("listed", "warnings"), [(16, 0), (32, 1), (48, 1)])
def test_the_tensors_decide_and_the_rule_cross_checks(listed, warnings, log):
    group = Group(0, "full", block_size=64, block_span=64, num_blocks=10)
    assert resolve_split(group, {"layer": Paging(40, 16, 64)}, {"a": [listed]}) == 4
    assert len(log) == warnings
