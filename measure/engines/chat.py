"""Renders a chat with the code that /v1/chat/completions runs. vLLM is imported only on use."""

import asyncio
import copy
from typing import Any

from kvfill.errors import KVFillError
from kvfill.measure.engines.flags import EngineFlags

# The server's flags that change a chat's tokens, beside the template and its arguments.
SERVER_OPTIONS = (
    "chat_template_content_format",
    "exclude_tools_when_tool_choice_none",
    "reasoning_effort_map",
)


class ChatRenderer:
    def __init__(self, flags: EngineFlags) -> None:
        from vllm.config import VllmConfig
        from vllm.renderers import renderer_from_config
        from vllm.renderers.online_renderer import OnlineRenderer

        flags.tokenizer  # noqa: B018 - says so if there is none
        self._model_config = copy.deepcopy(flags.model_config)
        self._model_config.quantization = None  # Its check needs a device, and no weight is read.
        self._renderer = renderer_from_config(VllmConfig(model_config=self._model_config))
        defaults = dict(flags.chat_options)
        given = {name: value for name, value in vars(flags.chat).items() if value}
        options = {"chat_template_content_format": "auto"} | {
            name: given[name] for name in SERVER_OPTIONS if name in given
        }
        self._online = OnlineRenderer(
            self._model_config,
            self._renderer,
            request_logger=None,
            chat_template=defaults.pop("chat_template", None),
            default_chat_template_kwargs=defaults,
            enable_auto_tools=True,
            **options,
        )
        self._runner = asyncio.Runner()

    def render(self, chat: dict[str, Any], most: int) -> list[int]:
        """Its first `most` tokens."""
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        self._model_config.max_model_len = most  # vLLM will cut to no more than this.
        request = ChatCompletionRequest(
            **copy.deepcopy(chat), truncate_prompt_tokens=most, truncation_side="right"
        )
        online = self._online
        if request.tool_choice in (None, "none", "auto") or online.use_harmony:
            rendering = online.render_chat(request)
        else:  # That would ask for a parser of the answer, before it made this call.
            rendering = online.preprocess_chat(
                request,
                request.messages,
                online.chat_template,
                online.chat_template_content_format,
                online.default_chat_template_kwargs,
                tool_dicts=[tool.model_dump() for tool in request.tools],
            )
        rendered = self._runner.run(rendering)
        if not isinstance(rendered, tuple):
            raise KVFillError(rendered.error.message)
        _, (engine_input,) = rendered
        return list(engine_input["prompt_token_ids"])

    def close(self) -> None:
        self._runner.close()
        self._renderer.shutdown()
