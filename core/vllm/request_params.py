"""What a request asks of the connector, in `kv_transfer_params`."""

from collections.abc import Mapping

from pydantic import Field

from kvfill.errors import KVFillError
from kvfill.plugins import StrategyOptions
from kvfill.plugins.options import validate

WHERE = "kv_transfer_params.kvfill"


class RequestParams(StrategyOptions):
    uncached_prompt_tokens: int | None = Field(default=None, ge=1)
    # It shares the prefix cache with filled requests, even if nothing is filled for it.
    approximate: bool = False
    # Its receipt is to hold the text that `real` stitches, and how the scheduler prefills.
    passages: bool = False
    scheduler: bool = False


NO_PARAMS = RequestParams()


def params_of(kv_transfer_params: Mapping[str, object] | None) -> RequestParams:
    given = (kv_transfer_params or {}).get("kvfill")
    if given is None:
        return NO_PARAMS
    if not isinstance(given, dict):
        raise KVFillError(f"{WHERE} must be a JSON object")
    # A proxy passes a prefill instance's receipt on to the decode instance.
    if given.keys() >= {"strategy", "tokens_filled"}:
        return NO_PARAMS
    return validate(RequestParams, given, WHERE)
